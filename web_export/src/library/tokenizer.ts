/** Text to ids and back, exactly as disco_py.task.tokenizer does it. */

import { Tokenizer as Backend } from "@huggingface/tokenizers";
import type * as api from "./api";

export class Tokenizer implements api.Tokenizer {
  readonly chatTemplate: string | undefined;
  /** By the names that a chat template knows them by, such as `eos_token`. */
  readonly specialTokens: Record<string, unknown>;
  readonly specialIds: Set<number>;
  private readonly backend: Backend;

  constructor(vocabulary: object, config: object) {
    this.chatTemplate = (config as { chat_template?: string }).chat_template;
    const named = Object.entries(config).filter(([name]) => name.endsWith("_token"));
    this.specialTokens = Object.fromEntries(named);
    const added = (vocabulary as { added_tokens: { id: number; special: boolean }[] }).added_tokens;
    this.specialIds = new Set(added.filter(({ special }) => special).map(({ id }) => id));
    this.backend = new Backend(vocabulary, config);
    useRustClasses(this.backend.pre_tokenizer as PreTokenizer | null);
  }

  encode(text: string): number[] {
    if (typeof text !== "string") throw new TypeError(`The prompt must be text, not ${text}.`);
    return this.backend.encode(text).ids;
  }

  /** For the text of a chat, whose template writes all the special tokens itself. */
  encodeBare(text: string): number[] {
    return this.backend.encode(text, { add_special_tokens: false }).ids;
  }

  decode(ids: readonly number[]): string {
    return ids.length ? this.backend.decode([...ids], { clean_up_tokenization_spaces: false }) : "";
  }
}

interface PreTokenizer {
  config?: { type?: string };
  pattern?: RegExp;
  tokenizers?: PreTokenizer[];
}

/**
 * The library writes two patterns with JavaScript's classes, which are not those of the Rust one
 * that Python uses: `\s` has U+FEFF and lacks U+0085, and `\d` is ASCII only.
 */
function useRustClasses(step: PreTokenizer | null): void {
  step?.tokenizers?.forEach(useRustClasses);
  if (step?.pattern && ["ByteLevel", "Digits"].includes(step.config?.type ?? "")) {
    const source = step.pattern.source
      .replaceAll("\\s", "\\p{White_Space}")
      .replaceAll("\\S", "\\P{White_Space}")
      .replaceAll("\\d", "\\p{N}");
    step.pattern = new RegExp(source, step.pattern.flags);
  }
}

/** Decodes tokens as they come. A token can end inside a character, which is then held back. */
export class TextStream {
  /** Tokens already given out. They can change how the next one is spelt, as with a space. */
  private before: number[];
  private pending: number[] = [];

  constructor(
    private readonly tokenizer: Tokenizer,
    prompt: readonly number[],
  ) {
    this.before = [...prompt];
  }

  push(id: number): string {
    this.pending.push(id);
    const piece = this.flush();
    if (!piece || piece.endsWith("\ufffd")) return "";
    this.before = this.pending;
    this.pending = [];
    return piece;
  }

  /** The text that is being held back. */
  flush(): string {
    const known = this.tokenizer.decode(this.before).length;
    return this.tokenizer.decode([...this.before, ...this.pending]).slice(known);
  }
}
