/** A file's bytes to records: the twin of disco_py.data.readers. */

import type { Recogniser } from "./columns";
import { csvRows } from "./csv";
import { type Cell, JsonText } from "./json";
import { at, DataError, Declined, strip } from "./text";

/** Of all files together, unpacked. A tab holds its tokens in memory; Python maps them from disk. */
export const MAX_BYTES = 100e6;

const KINDS = new Map([
  ["jsonl", "jsonl"],
  ["ndjson", "jsonl"],
  ["json", "json"],
  ["csv", "csv"],
  ["tsv", "tsv"],
]);
const TABLES = ["parquet", "pq", "arrow", "feather"];
const NOT_TEXT = ["pdf", "doc", "docx", "odt", "rtf", "xls", "xlsx", "ods", "zip", "zst", "xz"];

/** Where it is, and a row; or the whole of a text file, which is one document. */
export type DataRecord = { place: string; row: Cell } | { place: string; document: string };

const suffixOf = (name: string) => name.toLowerCase().match(/.\.([^.]+?)(\.gz)?$/)?.[1] ?? "";

/** A file's text, and its size in bytes, which may be at most `room`. */
export async function readText(file: File, room: number): Promise<{ text: string; size: number }> {
  const [name, suffix] = [file.name, suffixOf(file.name)];
  if (TABLES.includes(suffix)) throw new Declined(`${name}: a tab cannot read Parquet or Arrow.`);
  if (NOT_TEXT.includes(suffix)) {
    throw new DataError(
      `${name}: ${suffix.toUpperCase()} files cannot be read. Export or unpack it as text, CSV ` +
        "or JSON Lines, which may be gzipped.",
    );
  }
  const bytes = await unpacked(file, room);
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
    if (!text.includes("\0")) return { text: text.replace(/\r\n?/g, "\n"), size: bytes.length };
  } catch {
    // Reported below, as is a NUL.
  }
  throw new DataError(`${name} is not UTF-8 text. Save it as UTF-8 text, CSV or JSON Lines.`);
}

async function unpacked(file: File, room: number): Promise<Uint8Array> {
  const tooLarge = new Declined(`A tab reads at most ${MAX_BYTES / 1e6} MB of data.`);
  if (file.size > room) throw tooLarge;
  const buffer = await file.arrayBuffer().catch(() => {
    throw new DataError(`${file.name} cannot be opened. Choose files, not a folder.`);
  });
  const bytes = new Uint8Array(buffer);
  if (bytes[0] !== 0x1f || bytes[1] !== 0x8b) return bytes;
  const reader = file.stream().pipeThrough(new DecompressionStream("gzip")).getReader();
  const chunks = [];
  for (let size = 0; size <= room; ) {
    const { done, value } = await reader.read().catch(() => {
      throw new DataError(`${file.name} is a damaged or incomplete gzip file.`);
    });
    if (done) return new Uint8Array(await new Blob(chunks).arrayBuffer());
    chunks.push(value);
    size += value.length;
  }
  await reader.cancel();
  throw tooLarge;
}

export function* readRecords(
  text: string,
  name: string,
  columns: Recogniser,
): Generator<DataRecord> {
  const kind = KINDS.get(suffixOf(name));
  const place = (line: number) => `${name}, line ${line}`;
  if (!kind) {
    yield { place: name, document: text };
  } else if (kind === "json" || (kind === "jsonl" && strip(text.slice(0, 64)).startsWith("["))) {
    yield* jsonValues(new JsonText(text), place);
  } else if (kind === "jsonl") {
    for (const [index, raw] of text.split("\n").entries()) {
      // Files that were concatenated keep their byte order marks.
      const line = strip(raw, (character) => " \t\ufeff\x1a".includes(character));
      const where = place(index + 1);
      if (line) yield { place: where, row: at(where, () => new JsonText(line).whole()) };
    }
  } else {
    for (const [line, row] of csvRows(text, name, kind === "tsv" ? "\t,;|" : ",;\t|", columns)) {
      yield { place: place(line), row };
    }
  }
}

/** The items of an array, or objects one after another: many .json files are JSON Lines. */
function* jsonValues(json: JsonText, place: (line: number) => string): Generator<DataRecord> {
  const next = () => ({ place: place(json.line), row: json.value() });
  try {
    while (json.peek()) {
      if (!json.take("[")) {
        yield next();
        continue;
      }
      while (json.peek() !== "]") {
        yield next();
        if (!json.take(",")) break;
      }
      json.expect("]");
    }
  } catch (error) {
    throw error instanceof DataError
      ? new DataError(`${place(json.line)}: ${error.message}`)
      : error;
  }
}
