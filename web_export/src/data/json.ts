/**
 * JSON as disco_py.data.readers reads it, which `JSON.parse` cannot: a number keeps its spelling, a
 * string may hold a raw tab, NaN is allowed, and values may follow one another.
 */

import { DataError } from "./text";

const MAX_DEPTH = 900;
const SPACE = /[ \t\r\n]*/y;
const ATOM = /-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null|NaN|-?Infinity/y;
// biome-ignore lint/suspicious/noControlCharactersInRegex: these are what it looks for
const CONTROL = /\\[\s\S]|([\x00-\x1f])/g;

/** A number, as Python would print it. */
export class Spelled {
  constructor(readonly text: string) {}
}

export type Cell = string | boolean | null | Spelled | Cell[] | Row;
export type Row = Map<string, Cell>;

const NAMED = new Map<string, Cell>([
  ["true", true],
  ["false", false],
  ["null", null],
  ["NaN", new Spelled("nan")],
  ["Infinity", new Spelled("inf")],
  ["-Infinity", new Spelled("-inf")],
  ["-0", new Spelled("0")],
]);

export class JsonText {
  private at = 0;
  private counted = 0;
  private lines = 1;

  constructor(private readonly text: string) {}

  /** The line of the next character that is not space. */
  get line(): number {
    this.peek();
    for (; this.counted < this.at; this.counted++)
      if (this.text[this.counted] === "\n") this.lines++;
    return this.lines;
  }

  /** The next character that is not space, or "" at the end. */
  peek(): string {
    this.match(SPACE);
    return this.text.charAt(this.at);
  }

  /** Steps over `mark` if it comes next. */
  take(mark: string): boolean {
    const isNext = this.peek() === mark;
    if (isNext) this.at++;
    return isNext;
  }

  expect(mark: string): void {
    if (!this.take(mark)) throw invalid(`expected ${mark}`);
  }

  /** The one value that is all of the text. */
  whole(): Cell {
    const value = this.value();
    if (this.peek()) throw invalid("more follows the record");
    return value;
  }

  value(depth = 0): Cell {
    if (depth > MAX_DEPTH) throw new DataError("the JSON is nested too deeply.");
    if (this.peek() === '"') return this.string();
    if (this.take("[")) return this.items("]", () => this.value(depth + 1));
    if (this.take("{")) return new Map(this.items("}", () => this.entry(depth + 1)));
    const atom = this.match(ATOM);
    if (!atom) throw invalid("expected a value");
    return NAMED.has(atom) ? (NAMED.get(atom) as Cell) : new Spelled(atom);
  }

  private items<T>(end: string, item: () => T): T[] {
    if (this.take(end)) return [];
    const items = [item()];
    while (this.take(",")) items.push(item());
    this.expect(end);
    return items;
  }

  private entry(depth: number): [string, Cell] {
    if (this.peek() !== '"') throw invalid("expected a name in double quotes");
    const name = this.string();
    this.expect(":");
    return [name, this.value(depth)];
  }

  private string(): string {
    const { text, at } = this;
    let end = at + 1;
    while (end < text.length && text[end] !== '"') end += text[end] === "\\" ? 2 : 1;
    const escaped = (found: string, raw?: string) =>
      raw ? JSON.stringify(raw).slice(1, -1) : found;
    try {
      const value = JSON.parse(text.slice(at, end + 1).replace(CONTROL, escaped));
      this.at = end + 1;
      return value;
    } catch {
      throw invalid("a string is not closed, or has a bad escape");
    }
  }

  private match(pattern: RegExp): string {
    pattern.lastIndex = this.at;
    const found = pattern.exec(this.text)?.[0] ?? "";
    this.at += found.length;
    return found;
  }
}

/** A CSV cell holds a list as JSON text. */
export function asList(cell: Cell): Cell {
  try {
    return typeof cell === "string" ? new JsonText(cell).whole() : cell;
  } catch {
    return (cell as string).trim() ? cell : null;
  }
}

const invalid = (why: string) => new DataError(`not valid JSON (${why}).`);
