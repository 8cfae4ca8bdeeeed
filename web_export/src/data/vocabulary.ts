/** A task's tokenizer, if it is of the kind for which JavaScript's library gives Python's ids. */

import { Tokenizer } from "../library/tokenizer";
import { Declined } from "./text";

/** No token reaches across a single space between two words, so words can be tokenized apart. */
const CUT = /(?<=\P{White_Space}) (?=\P{White_Space})/gu;
const MOST_KNOWN_WORDS = 50_000;

interface Step {
  type: string;
  pretokenizers?: Step[];
  use_regex?: boolean;
  add_prefix_space?: boolean;
}

export interface VocabularyFile {
  normalizer: object | null;
  pre_tokenizer: Step | null;
  added_tokens: {
    id: number;
    content: string;
    special: boolean;
    lstrip: boolean;
    rstrip: boolean;
  }[];
  model: { vocab: Record<string, number>; merges?: unknown; dropout?: number | null };
}

const utf8 = new TextEncoder();
export const byteLength = (text: string) =>
  (/[^ -~\n]/.test(text) ? utf8.encode(text) : text).length;

export class Vocabulary {
  readonly tokenizer: Tokenizer;
  readonly eosId: number;
  /** What the tokenizer puts before a text: one id, or none. */
  readonly bos: number[];
  /** The tokens that may close a turn of a chat. */
  readonly markers: string[];
  /** The bytes that each token spells. */
  readonly widths: number[] = [];
  private readonly known = new Map<string, number[]>();

  constructor(file: VocabularyFile, config: { eos_token: string }) {
    if (!spellsBytes(file)) {
      throw new Declined("Its tokenizer is not of GPT-2's kind, the one that a tab can reproduce.");
    }
    this.tokenizer = new Tokenizer(file, config);
    for (const [token, id] of Object.entries(file.model.vocab)) this.widths[id] = token.length;
    for (const { id, content } of file.added_tokens) this.widths[id] = byteLength(content);
    const eos = file.added_tokens.find(({ content }) => content === config.eos_token);
    this.eosId = eos?.id ?? file.model.vocab[config.eos_token];
    const special = file.added_tokens.filter((token) => token.special);
    this.markers = [config.eos_token, ...special.map(({ content }) => content)];
    this.bos = this.tokenizer
      .encode("a")
      .slice(0, 1)
      .filter((id) => id !== file.model.vocab.a);
  }

  /** With no special token added. Most words have been seen before, and are looked up. */
  encode(text: string): number[] {
    const { known } = this;
    const ids = [];
    for (let start = 0, end = 0; start < text.length; start = end) {
      CUT.lastIndex = start + 1;
      end = CUT.test(text) ? CUT.lastIndex - 1 : text.length;
      const word = text.slice(start, end);
      if (known.size > MOST_KNOWN_WORDS) known.clear();
      const own = known.get(word) ?? this.tokenizer.encodeBare(word);
      known.set(word, own);
      for (const id of own) ids.push(id);
    }
    return ids;
  }

  /** A remembered word can keep the whole file that it was cut from in memory. */
  forgetWords(): void {
    this.known.clear();
  }
}

/** Then a text's tokens spell exactly its bytes, which stands in for character offsets. */
function spellsBytes({ normalizer, pre_tokenizer, added_tokens, model }: VocabularyFile): boolean {
  const steps = pre_tokenizer?.pretokenizers ?? (pre_tokenizer ? [pre_tokenizer] : []);
  const [last, ...others] = steps.toReversed();
  return (
    !normalizer &&
    last?.type === "ByteLevel" &&
    last.use_regex !== false &&
    !last.add_prefix_space &&
    others.every(({ type }) => type === "Digits") &&
    Boolean(model.merges && !model.dropout && "a" in model.vocab) &&
    !added_tokens.some(
      ({ content, lstrip, rstrip }) => lstrip || rstrip || content.search(CUT) >= 0,
    )
  );
}
