/**
 * A row's messages through a chat template: the twin of disco_py.data.chat and .sandbox_worker.
 *
 * Only for a template that loops over the messages and joins strings, as ChatML does, which is where
 * JavaScript's Jinja and Python's agree.
 */

import { Chat } from "../library/chat";
import { asList, type Cell, Spelled } from "./json";
import { DataError, Declined, isSpace, strip } from "./text";
import type { Vocabulary } from "./vocabulary";

const ROLES = ["system", "developer", "user", "assistant", "tool", "function", "ipython"];
const OTHER_NAMES = new Map([
  ["human", "user"],
  ...["gpt", "model", "bot"].map((name) => [name, "assistant"] as const),
]);
const FIELDS = ["role", "from", "content", "value", "weight"];
const MARK = "\0an answer\0";

const STRING = /'(?:[^'\\]|\\[n'"\\])*'|"(?:[^"\\]|\\[n'"\\])*"/g;
const TAG = /\{[{%]-?(.*?)-?[%}]\}/gs;
/** With every string emptied: literals, special tokens, and a message's fields, joined by +. */
const TEXTS = /^(''|[be]os_token|(m|message|messages\[0\])(\.role|\.content|\[''\])|[\s+])+$/;
const LOGIC = /\b(and|or|not|loop\.(first|last)|add_generation_prompt)\b|[=!]=|^\s*(el)?if\b/g;
const STRUCTURE = /^\s*(for (m|message) in messages|else|endfor|endif)\s*$/;

export interface Turn {
  role: string;
  content: string;
  isAnswer: boolean;
}

export function turnsOf(cell: Cell): Turn[] {
  const turns = asList(cell) || [];
  if (!Array.isArray(turns)) throw new DataError("the messages should be a list.");
  return turns.map((turn, index) => turnOf(turn, `message ${index + 1}`));
}

function turnOf(turn: Cell, name: string): Turn {
  const all = [...(turn instanceof Map ? turn : [])].map(([k, v]) => [k.toLowerCase(), v] as const);
  const fields = new Map(all.filter(([, value]) => value !== null));
  const other = [...fields.keys()].find((key) => !FIELDS.includes(key));
  if (other) throw new Declined(`${name} has "${other.slice(0, 40)}", which a tab cannot render.`);
  const given = fields.get("role") || fields.get("from");
  if (typeof given !== "string" || !all.some(([key]) => /^(content|value|tool_calls)$/.test(key))) {
    throw new DataError(`${name} should look like {"role": "user", "content": "..."}.`);
  }
  const lower = strip(given).toLowerCase();
  const role = OTHER_NAMES.get(lower) ?? lower;
  if (!ROLES.includes(role)) throw new DataError(`${name} has the role "${role.slice(0, 40)}".`);
  const content = contentOf(fields.get("content") ?? fields.get("value") ?? "", name);
  const weight = fields.get("weight");
  const isLeftOut = weight === false || (weight instanceof Spelled && Number(weight.text) === 0);
  return { role, content, isAnswer: role === "assistant" && Boolean(strip(content)) && !isLeftOut };
}

function contentOf(content: Cell, name: string): string {
  if (content instanceof Spelled) return content.text;
  if (typeof content === "boolean") return content ? "True" : "False";
  const parts = Array.isArray(content)
    ? content.map((part) => (part instanceof Map ? part.get("text") : part))
    : [content];
  if (parts.every((part) => typeof part === "string")) return parts.join("");
  throw new DataError(`the content of ${name} is not text.`);
}

export class ChatRenderer {
  private readonly chat: Chat;

  constructor(
    override: string | null,
    private readonly vocabulary: Vocabulary,
  ) {
    const source = override || vocabulary.tokenizer.chatTemplate;
    if (!source) throw new DataError("this is a chat, but the task has no chat template.");
    if (!isSimple(source)) {
      throw new Declined("this is a chat, and the task's chat template is more than a tab can do.");
    }
    this.chat = new Chat(source, vocabulary.tokenizer);
  }

  /** The text in pieces: masked, trained, masked, and so on. Each answer ends with its marker. */
  render(turns: Turn[]): string[] {
    const frame = this.text(
      turns.map((turn) => (turn.isAnswer ? { ...turn, content: MARK } : turn)),
    );
    const [first, ...rest] = frame.split(MARK);
    const answers = turns.filter(({ isAnswer }) => isAnswer);
    const pieces = rest.flatMap((after, index) => {
      let end = 0;
      while (isSpace(after[end])) end++;
      const closing = this.vocabulary.markers.filter((marker) => after.startsWith(marker, end));
      end += Math.max(0, ...closing.map(({ length }) => length));
      return [answers[index]?.content + after.slice(0, end), after.slice(end)];
    });
    if (rest.length === answers.length && first + pieces.join("") === this.text(turns)) {
      return [first, ...pieces];
    }
    throw new Declined("the chat template rewrites this chat's answers, which a tab cannot mask.");
  }

  private text(turns: Turn[]): string {
    return this.chat.render(turns, false);
  }
}

function isSimple(source: string): boolean {
  const isPlain = ([whole, raw]: string[]) => {
    const code = raw.replace(STRING, "''");
    if (whole[1] === "{") return TEXTS.test(code);
    return STRUCTURE.test(code) || TEXTS.test(code.replace(LOGIC, " "));
  };
  return !/\{[{%#]/.test(source.replace(TAG, "")) && [...source.matchAll(TAG)].every(isPlain);
}
