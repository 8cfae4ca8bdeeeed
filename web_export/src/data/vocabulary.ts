/** A task's tokenizer, if it is of the kind for which JavaScript's library gives Python's ids. */

import { Tokenizer } from "../library/tokenizer";
import { Declined } from "./text";

/** Characters that are tokenized at a time. */
const PASSAGE = 8192;
/** No byte-level token reaches across the space between two letters. */
const CUT = /(?<=\p{L}) (?=\p{L})/gu;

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
export const byteLength = (text: string) => utf8.encode(text).length;

export class Vocabulary {
  readonly tokenizer: Tokenizer;
  readonly eosId: number;
  /** What the tokenizer puts before a text: one id, or none. */
  readonly bos: number[];
  /** The tokens that may close a turn of a chat. */
  readonly markers: string[];
  /** The bytes that each token spells. */
  readonly widths: number[] = [];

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

  /** The ids of a long text, in parts. */
  *passages(text: string): Generator<number[]> {
    for (let start = 0; start < text.length; ) {
      CUT.lastIndex = start + PASSAGE;
      const end = CUT.exec(text)?.index ?? text.length;
      yield this.tokenizer.encodeBare(text.slice(start, end));
      start = end;
    }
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
