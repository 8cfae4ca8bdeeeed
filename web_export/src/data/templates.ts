/**
 * A task's templates, where they only fill in columns. No JavaScript Jinja gives Python's result for
 * every filter and expression, so a task that needs more is left to `disco join`.
 */

import { type Cell, Spelled } from "./json";
import { Declined } from "./text";

const VARIABLE = /\{\{ *([A-Za-z_]\w*) *\}\}/;
const JINJAS_OWN = /^(row|self|not|[Tt]rue|[Ff]alse|[Nn]one|range|dict|cycler|joiner|namespace)$/;

export class Templates {
  /** For each role: literal text, a variable, literal text, and so on. */
  private readonly parts: [string, string[]][];
  readonly variables: string[];

  constructor(templates: Map<string, string>) {
    this.parts = [...templates].map(([role, source]) => [
      role,
      source.replace(/\r\n?/g, "\n").split(VARIABLE),
    ]);
    const every = (parity: number) =>
      this.parts.flatMap(([, parts]) => parts.filter((_, index) => index % 2 === parity));
    this.variables = [...new Set(every(1))];
    const hasSyntax = every(0).some((literal) => /\{([{%#]|$)/.test(literal));
    if (hasSyntax || this.variables.some((name) => JINJAS_OWN.test(name))) {
      throw new Declined(
        "Its data templates do more than fill in columns, which is all a tab can.",
      );
    }
  }

  render(cell: (variable: string) => Cell): [string, string][] {
    return this.parts.map(([role, parts]) => [
      role,
      parts.map((part, index) => (index % 2 ? printed(cell(part)) : part)).join(""),
    ]);
  }
}

function printed(cell: Cell): string {
  if (cell === null || typeof cell === "string") return cell ?? "";
  if (typeof cell === "boolean") return cell ? "True" : "False";
  if (cell instanceof Spelled) return cell.text;
  throw new Declined("a tab cannot put a list or an object into a template.");
}
