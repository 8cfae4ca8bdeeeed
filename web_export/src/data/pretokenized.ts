/** Rows that already hold token ids: the twin of disco_py.data.pretokenized. */

import { asList, type Cell, Spelled } from "./json";
import { IGNORED } from "./packing";
import { DataError } from "./text";

const MASKS = ["completion_mask", "assistant_masks"];
const PER_TOKEN = ["labels", "attention_mask", "position_ids", ...MASKS];
const LENGTHS = ["sequence_lengths", "seq_lengths"];
export const PRETOKENIZED_COLUMNS = [...PER_TOKEN, ...LENGTHS];

type Columns = Map<string, number[]>;

export interface Tokenized {
  ids: number[];
  labels: number[];
  /** Where each sequence that was packed into the row begins. */
  starts: number[];
}

/** The whole row without its padding, however long it is. */
export function checkRow(cells: Map<string, Cell>, vocabularySize: number): Tokenized {
  const columns: Columns = new Map();
  for (const [name, cell] of cells) {
    const values = asList(cell);
    if (values !== null) columns.set(name, integers(name, values));
  }
  const ids = columns.get("input_ids") ?? [];
  for (const [name, { length }] of columns) {
    if (PER_TOKEN.includes(name) && length !== ids.length) {
      throw new DataError(
        `${name} has ${length} values for ${ids.length} token ids. It needs one for each.`,
      );
    }
  }
  const [real, ...masks] = ["attention_mask", ...MASKS].map((name) => {
    const mask = columns.get(name) ?? ids.map(() => 1);
    const odd = mask.find((value) => value !== 0 && value !== 1);
    if (odd) throw new DataError(`${name} should hold only 0 and 1, not ${odd}.`);
    return mask;
  });
  const labels = (columns.get("labels") ?? ids).map((label, index) =>
    masks.every((mask) => mask[index]) ? label : IGNORED,
  );
  const opens = sequenceStarts(columns, labels, real);
  const row: Tokenized = { ids: [], labels: [], starts: [0] };
  let isOpening = false;
  for (const [index, id] of ids.entries()) {
    isOpening ||= opens.has(index);
    if (!real[index]) continue;
    checkRange("token id", id, vocabularySize);
    if (labels[index] !== IGNORED) checkRange("label", labels[index], vocabularySize);
    const isStart = isOpening && row.ids.length > 0;
    if (isStart) row.starts.push(row.ids.length);
    row.ids.push(id);
    row.labels.push(isStart ? IGNORED : labels[index]);
    isOpening = false;
  }
  return row;
}

function integers(name: string, values: Cell): number[] {
  const takesFlags = name !== "input_ids" && name !== "labels";
  const numbers = (Array.isArray(values) ? values : [null]).map((value) => {
    if (value instanceof Spelled) return Number(value.text);
    return takesFlags && typeof value === "boolean" ? Number(value) : Number.NaN;
  });
  if (numbers.every(Number.isSafeInteger)) return numbers;
  throw new DataError(`${name} should be a list of whole numbers.`);
}

/** The tokens that start a sequence. Masks the padding of a packed row in `labels`. */
function sequenceStarts(columns: Columns, labels: number[], real: number[]): Set<number> {
  const positions = columns.get("position_ids");
  const breaks = positions?.flatMap((at, i) => (i && at !== positions[i - 1] + 1 ? [i] : []));
  const opens = new Set(breaks);
  for (const name of LENGTHS) {
    const lengths = columns.get(name);
    if (!lengths) continue;
    const starts = [0];
    for (const length of lengths) starts.push(starts[starts.length - 1] + length);
    const total = starts.pop();
    const realPlaces = real.flatMap((isReal, index) => (isReal ? [index] : []));
    if (lengths.some((n) => n < 0) || (total !== labels.length && total !== realPlaces.length)) {
      throw new DataError(
        `${name} adds up to ${total}, but the row has ${labels.length} token ids.`,
      );
    }
    if (total !== labels.length) {
      for (const start of starts) opens.add(realPlaces[start]);
      continue;
    }
    // Psyche lists padding as a last sequence, through which the positions keep counting.
    const last = starts.at(-1) ?? 0;
    if (positions && last && !opens.has(last) && starts.slice(1, -1).every((s) => opens.has(s))) {
      if (new Set(columns.get("input_ids")?.slice(last)).size < 2) labels.fill(IGNORED, last);
    }
    for (const start of starts) opens.add(start);
  }
  return opens;
}

function checkRange(what: string, value: number, vocabularySize: number): void {
  if (value >= 0 && value < vocabularySize) return;
  throw new DataError(
    `${what} ${value} is outside this task's vocabulary (0-${vocabularySize - 1}). ` +
      "Was the data tokenized with the task's tokenizer?",
  );
}
