/**
 * The participant's half of the codec: the twin of disco_py.protocol.codec, which explains it.
 *
 * `decode` rounds to float32 after each operation, as NumPy does, so every copy of a model has the
 * same bits.
 */

import { sha256 } from "@noble/hashes/sha2.js";
import {
  bytesOf,
  headroom,
  type Integers,
  keystream,
  type Lane,
  type Narrow,
  zeros,
} from "./lanes";
import { sizeOf, split, totalSize } from "./layout";
import type { Layout, Plan, TensorInfo } from "./messages";
import { statistics } from "./scores";
import { roundTokens, type Task } from "./task";

const CODE_BITS = 4;
const FINE_STEP = 2 ** -26;
const ROWS_PER_ROOT_TOKEN = 60;
const DECOYS = 8;
const TABLE_MEMORY = Math.fround(0.7);
/** Adding this and taking it away again rounds to the nearest whole number, ties to even. */
const ROUNDER = 1.5 * 2 ** 52;

const { fround } = Math;

export class Codec {
  readonly isCompact: boolean;
  readonly size: number;
  readonly rowCount: number;
  /** Those of which only chosen rows travel. */
  readonly tables: TensorInfo[];
  private readonly stepCount: number;

  constructor(
    task: Task,
    readonly layout: Layout,
  ) {
    this.isCompact = task.federation.updates === "compact";
    this.size = totalSize(layout.tensors);
    this.rowCount = Math.floor(ROWS_PER_ROOT_TOKEN * Math.sqrt(roundTokens(task)));
    this.tables = layout.tensors.filter(
      ({ table, shape }) => this.isCompact && table && 2 * this.rowCount < shape[0],
    );
    this.stepCount = this.isCompact ? layout.tensors.length : 0;
  }

  get maxPayload(): number {
    return 4 * this.size + 8 * (2 + this.stepCount) + 64;
  }

  /** Tokens, summed loss and each tensor's size; then the votes. */
  sketchLanes(parties: number): Lane[] {
    return [
      { length: 2 + this.stepCount, bits: 64 },
      { length: this.overTables(([rows]) => rows), bits: 1 + headroom(parties) },
    ];
  }

  /** The codes; then the fine values. */
  updateLanes(parties: number): Lane[] {
    if (!this.isCompact) {
      return [
        { length: 0, bits: 8 },
        { length: this.size, bits: 32 },
      ];
    }
    const unsent = this.overTables(([rows, width]) => (rows - this.rowCount) * width);
    return [
      { length: this.size - unsent, bits: CODE_BITS + headroom(parties) },
      { length: this.overTables(([, width]) => width), bits: 32 },
    ];
  }

  /** Whether a plan that came over the network is one for this model. */
  fits({ steps, rows }: Plan): boolean {
    const isBitmap = (table: TensorInfo, index: number) =>
      rows[index].length === Math.ceil(table.shape[0] / 8) &&
      chosen(rows[index], table).length === this.rowCount;
    const counts = steps.length === this.stepCount && rows.length === this.tables.length;
    return counts && this.tables.every(isBitmap);
  }

  /** The update that codes stand for. */
  decode(plan: Plan, total: Integers[]): Float32Array {
    const update = new Float32Array(this.size);
    if (!this.isCompact) return addCodes(update, total[1] as Narrow, FINE_STEP);
    for (const { part, step, rows, codes, fine } of this.pieces(plan, update, total)) {
      if (!rows) {
        addCodes(part, codes, step);
        continue;
      }
      const common = addCodes(new Float32Array(fine.length), fine, FINE_STEP);
      for (let start = 0; start < part.length; start += common.length) part.set(common, start);
      for (const [index, row] of rows.entries()) {
        addCodes(rowOf(part, row, fine.length), rowOf(codes, index, fine.length), step);
      }
    }
    return update;
  }

  /** For each tensor: its values, step, chosen rows if it is sparse, codes and fine values. */
  *pieces(plan: Plan, vector: Float32Array, summand: Integers[]) {
    let [codes, fine] = summand as Narrow[];
    for (const [index, [tensor, part]] of split(this.layout.tensors, vector).entries()) {
      const bitmap = plan.rows[this.tables.indexOf(tensor)];
      const rows = bitmap && chosen(bitmap, tensor);
      const width = rows ? tensor.shape[1] : 0;
      const count = rows ? rows.length * width : sizeOf(tensor);
      const step = fround(plan.steps[index]);
      yield { part, step, rows, codes: codes.subarray(0, count), fine: fine.subarray(0, width) };
      [codes, fine] = [codes.subarray(count), fine.subarray(width)];
    }
  }

  private overTables(count: (shape: number[]) => number): number {
    return this.tables.reduce((sum, { shape }) => sum + count(shape), 0);
  }
}

/** One update on its way out. It takes over `residual`, which starts as the whole update. */
export class Encoder {
  private readonly common: Float32Array[] = [];

  constructor(
    private readonly codec: Codec,
    readonly residual: Float32Array,
    private readonly tokens: number,
  ) {}

  /** The first summand. `loss` is summed over the tokens. */
  sketch(loss: number, parties: number): Integers[] {
    const { codec, tokens } = this;
    const summand = zeros(codec.sketchLanes(parties));
    let votes = summand[1] as Narrow;
    const parts = codec.isCompact ? split(codec.layout.tensors, this.residual) : [];
    const sizes = parts.map(([tensor, part]) => {
      if (!codec.tables.includes(tensor)) return tokens * rootMeanSquare([part]);
      const rows = this.vote(part, votes.subarray(0, tensor.shape[0]));
      votes = votes.subarray(tensor.shape[0]);
      return tokens * rootMeanSquare(rows);
    });
    (summand[0] as BigInt64Array).set([BigInt(tokens), ...statistics([loss, ...sizes], parties)]);
    return summand;
  }

  /** The second summand: the update times this party's share of the tokens. */
  encode(plan: Plan): Integers[] {
    const lanes = this.codec.updateLanes(plan.parties);
    const summand = zeros(lanes);
    const weight = this.tokens / plan.tokens;
    const [coarseLimit, wideLimit] = lanes.map((lane) => this.limit(lane, plan));
    if (!this.codec.isCompact) {
      quantise(this.residual, FINE_STEP / weight, wideLimit, summand[1] as Narrow);
      return summand;
    }
    const common = this.common.values();
    for (const piece of this.codec.pieces(plan, this.residual, summand)) {
      const { part, step, rows, codes, fine } = piece;
      if (!rows) {
        quantise(part, step / weight, coarseLimit, codes);
        continue;
      }
      quantise(common.next().value as Float32Array, FINE_STEP / weight, wideLimit, fine);
      for (const [index, row] of rows.entries()) {
        const width = fine.length;
        quantise(rowOf(part, row, width), step / weight, coarseLimit, rowOf(codes, index, width));
      }
      for (let i = 0; i < part.length; i++) part[i] *= TABLE_MEMORY;
    }
    return summand;
  }

  /** Takes the common row out of `table`, votes for the rows farthest from it, returns those. */
  private vote(table: Float32Array, votes: Narrow): Float32Array[] {
    const [height, width] = [votes.length, table.length / votes.length];
    const sums = new Float64Array(width);
    for (let at = 0; at < table.length; ) for (let j = 0; j < width; j++) sums[j] += table[at++];
    const distances = new Float32Array(height).map((_, row) => {
      let distance = 0;
      for (let j = 0; j < width; j++) distance += (table[row * width + j] - sums[j] / height) ** 2;
      return distance;
    });
    const ranked = Uint32Array.from(distances.keys()).sort((a, b) => distances[b] - distances[a]);
    const farthest = [...ranked.subarray(0, this.codec.rowCount)];
    const rows = farthest.map((row) => rowOf(table, row, width));
    for (const row of rows) for (let j = 0; j < width; j++) sums[j] -= row[j];
    const common = Float32Array.from(sums, (sum) => sum / (height - rows.length));
    for (let at = 0; at < table.length; ) for (let j = 0; j < width; j++) table[at++] -= common[j];
    this.common.push(common);
    const chance = keystream(sha256(bytesOf(distances)), height);
    for (let row = 0; row < height; row++) if (chance[row] < DECOYS) votes[row] = -1;
    for (const row of farthest) votes[row] = -1;
    return rows;
  }

  /** This party's share of a lane's range. The shares add up to no more than the range. */
  private limit({ bits }: Lane, plan: Plan): number {
    const range = BigInt(2 ** (bits - 1) - 1 - plan.parties);
    return Number((range * BigInt(this.tokens)) / BigInt(plan.tokens)) + 1;
  }
}

function addCodes(values: Float32Array, codes: Narrow, step: number): Float32Array {
  for (let i = 0; i < values.length; i++) values[i] += fround(fround(codes[i]) * step);
  return values;
}

/** Writes `values / step` to `codes`, and leaves in `values` what the codes do not hold. */
function quantise(values: Float32Array, exactStep: number, limit: number, codes: Narrow): void {
  // Above 2^24, float32 could round the limit up.
  const bound = fround(limit < 2 ** 24 ? limit : limit * (1 - 2 ** -23));
  const step = fround(exactStep);
  for (let i = 0; i < values.length; i++) {
    const code = Math.max(-bound, Math.min(bound, fround(values[i] / step))) + ROUNDER - ROUNDER;
    codes[i] = code;
    values[i] -= fround(code * step);
  }
}

function rootMeanSquare(parts: Float32Array[]): number {
  let sum = 0;
  for (const part of parts) for (let i = 0; i < part.length; i++) sum += part[i] * part[i];
  return Math.sqrt(sum / (parts.length * parts[0].length));
}

function rowOf<T extends Float32Array | Narrow>(values: T, row: number, width: number): T {
  return values.subarray(row * width, (row + 1) * width) as T;
}

function chosen(bitmap: Uint8Array, { shape }: TensorInfo): number[] {
  const rows = [];
  for (let row = 0; row < shape[0]; row++) if ((bitmap[row >> 3] >> (row & 7)) & 1) rows.push(row);
  return rows;
}
