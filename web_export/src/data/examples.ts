/** Files to tokens and labels, in sequences that fit the context: as disco_py.data.encode. */

import type { DataSpec } from "../federation/task";
import { type Draft, documentOf, Formatter } from "./formats";
import { IGNORED } from "./packing";
import { checkRow, type Tokenized } from "./pretokenized";
import { MAX_BYTES, readRecords, readText } from "./readers";
import { at, count, DataError, Declined } from "./text";
import { byteLength, type Vocabulary } from "./vocabulary";

const MAX_TOKEN_CHARACTERS = 256;
const NOTHING_TRAINED = "with no trained token";

export interface Counts {
  kept: number;
  truncated: number;
  dropped: Record<string, number>;
  tokens: number;
  trained: number;
}

/** All kept rows, end to end. */
export interface Examples {
  ids: Int32Array;
  labels: Int32Array;
  /** Where each row begins. */
  rows: number[];
  /** Of each sequence that has a token to predict: its start, length, and its row's first such. */
  sequences: [start: number, length: number, first: number][];
  counts: Counts;
}

export interface Reading {
  spec: DataSpec;
  contextLength: number;
  vocabulary: Vocabulary;
  /** The participant's own column for some roles. */
  columns: Record<string, string>;
}

export async function readExamples(files: File[], reading: Reading): Promise<Examples> {
  const formatter = new Formatter(reading.spec, reading.columns, reading.vocabulary);
  const builder = new Builder(reading);
  let room = MAX_BYTES;
  for (const file of files) {
    const { text, size } = await readText(file, room);
    room -= size;
    for (const record of readRecords(text, file.name, formatter.recogniser)) {
      at(record.place, () =>
        builder.add("row" in record ? formatter.draft(record.row) : documentOf(record.document)),
      );
    }
  }
  reading.vocabulary.forgetWords();
  const examples = builder.finish();
  if (examples.counts.trained) return examples;
  const name = files[0].name + (files.length > 1 ? ` and ${files.length - 1} more` : "");
  const isEmpty = Object.keys(examples.counts.dropped).every((reason) => reason === "empty");
  const cause = isEmpty ? "it is empty" : describeRows(examples.counts);
  throw new DataError(`${name} has nothing to train on: ${cause}.`);
}

export function describeRows({ kept, truncated, dropped }: Counts): string {
  const reasons = Object.entries(dropped).map(
    ([reason, rows]) => `${count(rows, "row")} ${reason}`,
  );
  return [
    `${count(kept, "row")} kept`,
    ...(truncated ? [`${truncated.toLocaleString("en")} cut to fit the context`] : []),
    ...(reasons.length ? [`dropped: ${reasons.join("; ")}`] : []),
  ].join(", ");
}

class Builder {
  private ids: Int32Array = new Int32Array(2 ** 16);
  private labels: Int32Array = new Int32Array(2 ** 16);
  private readonly rows: number[] = [];
  private readonly sequences: Examples["sequences"] = [];
  private readonly counts: Counts = { kept: 0, truncated: 0, dropped: {}, tokens: 0, trained: 0 };

  constructor(private readonly reading: Reading) {}

  add(draft: Draft): void {
    const { vocabulary, contextLength, spec } = this.reading;
    if (draft.kind === "dropped") this.drop(draft.reason);
    else if (draft.kind === "document") this.addDocument(draft.text);
    else if (draft.kind === "masked") this.addMasked(draft.pieces, draft.isFramed);
    else {
      const row = checkRow(draft.cells, vocabulary.widths.length);
      if (row.ids.length > contextLength && !spec.truncate) {
        throw new DataError(
          `the row has ${row.ids.length} tokens and the context holds ${contextLength}.`,
        );
      }
      this.addCut(row, NOTHING_TRAINED);
    }
  }

  finish(): Examples {
    const { rows, sequences, counts } = this;
    const [ids, labels] = [this.ids, this.labels].map((all) => all.slice(0, counts.tokens));
    return { ids, labels, rows, sequences, counts };
  }

  private addDocument(text: string): void {
    const { vocabulary, contextLength } = this.reading;
    const ids = vocabulary.encode(text);
    this.frame({ ids, labels: [] });
    const { length } = ids;
    const starts = Array.from(
      { length: Math.ceil(length / contextLength) },
      (_, n) => n * contextLength,
    );
    if (length < 2) this.drop(NOTHING_TRAINED);
    else this.keep({ ids, labels: ids, starts });
  }

  /** A token that overlaps one of the odd `pieces` is trained. */
  private addMasked(pieces: string[], isFramed: boolean): void {
    const { vocabulary, contextLength } = this.reading;
    const longest = 2 * (contextLength + 16) * MAX_TOKEN_CHARACTERS;
    const text = pieces.join("").slice(0, longest).toWellFormed();
    const ids = vocabulary.encode(text);
    const isTrained = new Uint8Array(byteLength(text));
    pieces.reduce((start, piece, index) => {
      isTrained.fill(index % 2, start, start + byteLength(piece));
      return start + byteLength(piece);
    }, 0);
    let end = 0;
    const labels = ids.map((id) => {
      let overlaps = 0;
      for (let left = vocabulary.widths[id]; left > 0; left--) overlaps |= isTrained[end++];
      return overlaps ? id : IGNORED;
    });
    if (end !== isTrained.length) {
      throw new Declined(
        "the tokenizer has no token for part of this text, so a tab cannot mask it.",
      );
    }
    const row = { ids, labels, starts: [0] };
    if (isFramed) this.frame(row);
    this.addCut(row, NOTHING_TRAINED + (ids.length > contextLength ? " within the context" : ""));
  }

  /** Adds BOS and EOS, in place, where the text lacks them. */
  private frame(row: Omit<Tokenized, "starts">): void {
    const { bos, eosId } = this.reading.vocabulary;
    if (row.ids.at(-1) !== eosId) for (const side of [row.ids, row.labels]) side.push(eosId);
    if (bos.length && row.ids[0] !== bos[0]) {
      row.ids.unshift(bos[0]);
      row.labels.unshift(IGNORED);
    }
  }

  private addCut(row: Tokenized, reasonIfUntrained: string): void {
    const { contextLength } = this.reading;
    const [ids, labels] = [row.ids, row.labels].map((side) => side.slice(0, contextLength));
    if (labels.slice(1).every((label) => label === IGNORED)) {
      this.drop(reasonIfUntrained);
      return;
    }
    if (row.ids.length > contextLength) this.counts.truncated++;
    this.keep({ ids, labels, starts: row.starts.filter((start) => start < contextLength) });
  }

  private keep({ ids, labels, starts }: Tokenized): void {
    const { counts, sequences } = this;
    const [offset, first] = [counts.tokens, sequences.length];
    counts.kept++;
    counts.tokens += ids.length;
    this.rows.push(offset);
    this.ids = written(this.ids, ids, offset);
    this.labels = written(this.labels, labels, offset);
    for (const [index, start] of starts.entries()) {
      const end = starts[index + 1] ?? ids.length;
      const trained = labels.slice(start + 1, end).filter((label) => label !== IGNORED).length;
      counts.trained += trained;
      if (trained) sequences.push([offset + start, end - start, first]);
    }
  }

  private drop(reason: string): void {
    this.counts.dropped[reason] = (this.counts.dropped[reason] ?? 0) + 1;
  }
}

/** `array`, or a longer copy, with `values` at `offset`. */
function written(array: Int32Array, values: number[], offset: number): Int32Array {
  const end = offset + values.length;
  const roomy = end <= array.length ? array : new Int32Array(Math.max(end, 2 * array.length));
  if (roomy !== array) roomy.set(array);
  roomy.set(values, offset);
  return roomy;
}
