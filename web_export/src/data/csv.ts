/** CSV by the rules of Python's `csv`, with the header found as disco_py.data.readers finds it. */

import type { Recogniser } from "./columns";
import type { Row } from "./json";
import { DataError, fold, strip } from "./text";

const TITLE_ROWS = 20;

/** Each row, after the number of its first line. */
export function* csvRows(
  content: string,
  name: string,
  separators: string,
  columns: Recogniser,
): Generator<[number, Row]> {
  // Files that were concatenated keep their byte order marks.
  const text = content.replace(/(?<=^|\n)\ufeff+/g, "");
  const head = text.split("\n", TITLE_ROWS);
  const [skipped, separator] = findHeader(head, separators, columns);
  // A header typed as "a, b" shows that a space after the separator is not part of a cell.
  const [names] = records(head[skipped], separator, false);
  const spaced = names?.cells.slice(1).some((cell) => cell.startsWith(" ")) ?? false;
  const body = text.slice(head.slice(0, skipped).reduce((sum, line) => sum + line.length + 1, 0));
  let header: string[] = [];
  let line = skipped + 1;
  const fault = (what: string) => new DataError(`${name}, line ${line}: ${what}`);
  for (const { cells, isValid } of records(body, separator, spaced)) {
    if (!isValid) {
      throw fault(
        "not valid CSV. A cell that starts with a double quote must end with one, and double " +
          "each one inside it.",
      );
    }
    const repeatsHeader = cells.length === header.length && cells.every((c, i) => c === header[i]);
    if (!header.length) {
      header = cells;
      const used = header.filter((column) => columns.wanted(column)).map(fold);
      const twice = used.find((column, index) => used.indexOf(column) < index);
      if (twice) throw fault(`two columns are named "${twice}". Rename one.`);
    } else if (cells.slice(header.length).some(Boolean)) {
      throw fault(
        `${cells.length} cells under ${header.length} column names. ` +
          `Put a cell that holds ${JSON.stringify(separator)} in double quotes.`,
      );
    } else if (strip(cells.join("")) && !repeatsHeader) {
      yield [line, new Map(header.map((column, index) => [column, cells[index] ?? ""]))];
    }
    line += cells.join("").split("\n").length;
  }
}

function* records(text: string, separator: string, spaced: boolean) {
  const endsCell = (at: number) => at >= text.length || text[at] === separator || text[at] === "\n";
  for (let at = 0; at < text.length; at++) {
    const cells: string[] = [];
    let isValid = true;
    for (let more = text[at] !== "\n"; more; ) {
      while (spaced && text[at] === " ") at++;
      let quoted = "";
      if (text[at] === '"') {
        let end = text.indexOf('"', at + 1);
        while (end >= 0 && text[end + 1] === '"') end = text.indexOf('"', end + 2);
        isValid &&= end >= 0 && endsCell(end + 1);
        quoted = text.slice(at + 1, end < 0 ? undefined : end).replaceAll('""', '"');
        at = end < 0 ? text.length : end + 1;
      }
      const start = at;
      while (!endsCell(at)) at++;
      cells.push(quoted + text.slice(start, at));
      more = text[at] === separator;
      if (more) at++;
    }
    yield { cells, isValid };
  }
}

/** The lines above the header, and the separator. Failing that, the likeliest, for the error. */
function findHeader(head: string[], separators: string, columns: Recogniser): [number, string] {
  const above = new Map<string, number>();
  const full = new Map<string, number>();
  const guesses = [];
  for (const [skipped, line] of head.entries()) {
    const splits = [...separators].map((separator) => {
      const [first] = records(line, separator, true);
      return { separator, cells: first?.cells ?? [] };
    });
    for (const { separator, cells } of splits.sort((a, b) => b.cells.length - a.cells.length)) {
      const filled = cells.filter(Boolean).length;
      // One cell that says "text" is data if the row just above is as full as its own, or if any
      // above could be the header of them both.
      const widest = full.get(separator) ?? 0;
      const known = cells.filter((cell) => columns.wanted(cell)).length;
      const standsOut = filled > Math.max(above.get(separator) ?? 0, widest) || known > 1;
      if (standsOut && columns.isHeader(cells)) return [skipped, separator];
      above.set(separator, filled);
      if (filled > 1 && cells.slice(1).every(Boolean)) {
        full.set(separator, Math.max(widest, cells.length)); // pandas gives its index no name
      }
      guesses.push({ filled: Math.min(2, filled), skipped, width: cells.length, separator });
    }
  }
  const [best] = guesses.sort(
    (a, b) => b.filled - a.filled || a.skipped - b.skipped || b.width - a.width,
  );
  return [best.skipped, best.separator];
}
