/** Sequences to rows, and rows to batches: the twin of disco_py.data.packing. */

import type { Random } from "./random";

export const IGNORED = -100;

export interface Sequence {
  ids: Int32Array;
  labels: Int32Array;
}

/** Rows of the context's length, end to end. */
export interface Batch {
  ids: Int32Array;
  /** Unshifted. -100 where masked, on padding, and at the first position of each example. */
  labels: Int32Array;
  /** From 0 for each example and for the padding, which is what keeps them apart. */
  positions: Int32Array;
}

export class Arrangement {
  constructor(
    readonly width: number,
    readonly packing: boolean,
    private readonly padsLeft: boolean,
    private readonly padId: number,
  ) {}

  /** Each sequence once. With `random`, both a row's members and the rows are shuffled. */
  rows(sequences: Sequence[], random: Random): Sequence[][] {
    const shuffled = random.shuffled(sequences);
    if (!this.packing) return shuffled.map((sequence) => [sequence]);
    return random.shuffled(bestFit(shuffled, this.width));
  }

  /** Always of the full width, even without packing: the graph has no other. */
  batch(rows: Sequence[][]): Batch {
    const size = rows.length * this.width;
    const ids = new Int32Array(size).fill(this.padId);
    const labels = new Int32Array(size).fill(IGNORED);
    const positions = new Int32Array(size);
    let at = 0;
    const count = (length: number) => {
      for (let position = 0; position < length; position++) positions[at++] = position;
    };
    for (const row of rows) {
      const padding = row.reduce((room, sequence) => room - sequence.ids.length, this.width);
      if (this.padsLeft) count(padding);
      for (const sequence of row) {
        ids.set(sequence.ids, at);
        labels.set(sequence.labels.subarray(1), at + 1);
        count(sequence.ids.length);
      }
      if (!this.padsLeft) count(padding);
    }
    return { ids, labels, positions };
  }
}

/** Longest first, each into the fullest row that has room. */
function bestFit(sequences: Sequence[], width: number): Sequence[][] {
  const rows: Sequence[][] = [];
  const byRoom = Array.from({ length: width + 1 }, (): Sequence[][] => []);
  for (const sequence of sequences.toSorted((a, b) => b.ids.length - a.ids.length)) {
    let room = sequence.ids.length;
    while (room < width && !byRoom[room].length) room++;
    const row = byRoom[room].pop() ?? [];
    if (row.push(sequence) === 1) rows.push(row);
    byRoom[room - sequence.ids.length].push(row);
  }
  return rows;
}
