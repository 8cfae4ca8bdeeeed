/** Which format a row has, and which columns play its roles: the twin of disco_py.data.columns. */

import type { DataSpec } from "../federation/task";
import { PRETOKENIZED_COLUMNS } from "./pretokenized";
import { DataError, fold } from "./text";

/** The roles that make each format, in the order in which formats are recognised. */
const FORMATS = {
  "pre-tokenized": ["input_ids"],
  messages: ["messages"],
  "prompt/completion": ["prompt", "completion"],
  "input/output": ["input", "output"],
  text: ["text"],
};
const ALIASES = new Map([
  ["input_ids", "inputs"],
  ["messages", "conversations"],
  ["input", "instruction"],
]);
const EXTRAS: Partial<Record<Format, string[]>> = {
  "pre-tokenized": PRETOKENIZED_COLUMNS,
  messages: ["tools"],
  "input/output": ["instruction"],
};

export type Format = keyof typeof FORMATS;
const ALL = Object.keys(FORMATS) as Format[];

export interface Shape {
  format: Format;
  /** The column for each role that is read straight from the row. */
  columns: Map<string, string>;
  /** The column for each template variable, if templates make the other roles. */
  variables?: Map<string, string>;
}

/** The participant could mend this by saying which of `columns` plays each of `roles`. */
export class ColumnsError extends DataError {
  constructor(
    message: string,
    readonly columns: string[],
    readonly roles: string[],
  ) {
    super(message);
  }
}

const formatsWith = (roles: string[]) =>
  ALL.filter((format) => FORMATS[format].some((role) => roles.includes(role)));

export const given = (values: Record<string, string | null>) =>
  new Map(Object.entries(values).filter((entry): entry is [string, string] => entry[1] !== null));

export class Recogniser {
  private readonly templated: string[];
  private readonly own: Map<string, string>;
  private readonly mapped: Map<string, string>;
  private readonly formats: Format[];
  private readonly known: Set<string>;
  /** Those that a participant is offered when its columns have other names. */
  private readonly roles: string[];

  /** `own` is the participant's column for some of the roles or template `variables`. */
  constructor(
    spec: DataSpec,
    own: Record<string, string>,
    private readonly variables: string[],
  ) {
    const task = given(spec.columns);
    this.templated = [...given(spec.templates).keys()];
    this.own = given(own);
    this.mapped = new Map([...task, ...this.own]);
    const byTask = formatsWith([...this.templated, ...task.keys()]);
    const chosen = formatsWith([...this.own.keys()].filter((role) => !variables.includes(role)));
    if (chosen.length > 1) {
      throw new DataError("Choose a column for the text, or for the input and output: not both.");
    }
    const isFree = chosen.length && !this.templated.length;
    this.formats = isFree ? chosen : [...new Set([ALL[0], ...(byTask.length ? byTask : ALL)])];
    const roles = Object.values(FORMATS).flat();
    const names = [...roles, ...PRETOKENIZED_COLUMNS, ...variables, ...ALIASES.values(), "tools"];
    this.known = new Set([...names, ...this.mapped.values()].map(fold));
    const offered = byTask.length ? FORMATS[byTask[0]] : ["text", "input", "output"];
    const direct = offered.filter((role) => !this.templated.includes(role));
    this.roles = [...new Set([...variables, ...direct])];
  }

  wanted(column: string): boolean {
    return this.known.has(fold(column));
  }

  isHeader(cells: string[]): boolean {
    const shape = this.find(cells, true);
    return Boolean(shape?.columns.size || shape?.variables?.size);
  }

  find(names: string[], inputsAreIds: boolean): Shape | undefined {
    const found = new Map(names.toReversed().map((name) => [fold(name), name]));
    const column = (role: string) => {
      const isOwn = this.own.has(role);
      for (const name of [this.mapped.get(role), isOwn ? undefined : role]) {
        if (name === undefined || !found.has(fold(name))) continue;
        return names.includes(name) ? name : found.get(fold(name));
      }
      const alias = !isOwn && (role !== "input_ids" || inputsAreIds) && ALIASES.get(role);
      return alias ? found.get(alias) : undefined;
    };
    const present = (roles: string[]) =>
      given(Object.fromEntries(roles.map((role) => [role, column(role) ?? null])));

    for (const format of this.formats) {
      const roles = FORMATS[format].filter((role) => !this.templated.includes(role));
      const columns = present(roles);
      if (columns.size < roles.length) continue;
      if (roles.length < FORMATS[format].length) {
        return { format, columns, variables: present(this.variables) };
      }
      for (const [extra, name] of present(EXTRAS[format] ?? [])) {
        // Whoever maps the input has said what all of it is.
        const isChosen = extra === "instruction" && this.mapped.has("input");
        if (!isChosen && ![...columns.values()].includes(name)) columns.set(extra, name);
      }
      return { format, columns };
    }
  }

  explain(names: string[]): ColumnsError {
    const listed = names.slice(0, 20).map((name) => `"${name.slice(0, 40)}"`);
    const needed = this.templated.length
      ? `this task needs ${this.roles.join(" and ")}`
      : `one of these is needed: ${this.formats.map((f) => FORMATS[f].join(" and ")).join("; ")}`;
    const message = `the columns are ${listed.join(", ")}, and ${needed}. Choose which to use.`;
    return new ColumnsError(message, names.filter(Boolean).slice(0, 200), this.roles);
  }
}
