/** Generation, by the same rules as disco_py.model.generate. */

import type { GenerateOptions, Model, ModelInfo } from "./api";
import type { Backend } from "./backend";
import { Cache, type Decoder } from "./decoder";
import type { Metadata } from "./files";
import { createSampler, settings } from "./sampling";
import { TextStream, type Tokenizer } from "./tokenizer";

/** A long prompt is read in parts: that bounds memory, skips masked scores and lets a stop in. */
const TOKENS_AT_ONCE = 128;
/** The longest that we keep the event loop waiting, unless one step takes longer. */
const BUSY_MS = 30;

export class LanguageModel implements Model {
  readonly info: ModelInfo;
  private busySince = performance.now();

  constructor(
    private readonly decoder: Decoder,
    readonly tokenizer: Tokenizer,
    private readonly metadata: Metadata,
    backend: Backend,
  ) {
    const { title, parameters, contextLength } = metadata;
    this.info = { title, parameters, contextLength, ...backend };
  }

  async generate(prompt: string, options?: GenerateOptions): Promise<string> {
    let text = "";
    for await (const piece of this.stream(prompt, options)) text += piece;
    return text;
  }

  async *stream(prompt: string, options: GenerateOptions = {}): AsyncGenerator<string, void> {
    const { maxNewTokens, ...sampling } = settings(options);
    const sample = createSampler(sampling);
    const { contextLength, eosId } = this.metadata;
    let window = this.firstWindow(this.tokenizer.encode(prompt));
    const text = new TextStream(this.tokenizer, window);
    const cache = new Cache();
    try {
      for (let count = 0; count < maxNewTokens; count++) {
        const id = sample(await this.catchUp(window, cache, options.signal));
        if (id === eosId) break;
        options.onToken?.(id);
        if (window.push(id) > contextLength) {
          window = window.slice(-Math.max(1, Math.floor(contextLength / 2)));
          cache.clear();
        }
        const piece = text.push(id);
        if (piece) yield piece;
      }
      const rest = text.flush();
      if (rest) yield rest;
    } finally {
      cache.clear();
    }
  }

  async logits(prompt: string | readonly number[]): Promise<Float32Array> {
    const ids = typeof prompt === "string" ? this.tokenizer.encode(prompt) : Array.from(prompt);
    const { vocabularySize } = this.metadata;
    const bad = ids.findIndex((id) => !Number.isInteger(id) || id < 0 || id >= vocabularySize);
    if (bad >= 0) {
      throw new RangeError(`${ids[bad]} is not a token id: they are 0 to ${vocabularySize - 1}.`);
    }
    const cache = new Cache();
    try {
      return await this.catchUp(this.firstWindow(ids), cache);
    } finally {
      cache.clear();
    }
  }

  dispose(): void {
    this.decoder.dispose();
  }

  private firstWindow(ids: number[]): number[] {
    const { bosId, eosId, contextLength } = this.metadata;
    return ids.length ? ids.slice(-contextLength) : [bosId ?? eosId];
  }

  /** Reads the part of `window` that `cache` lacks, and returns the logits of the next token. */
  private async catchUp(window: number[], cache: Cache, signal?: AbortSignal) {
    for (;;) {
      if (performance.now() - this.busySince > BUSY_MS) {
        await nextTask();
        this.busySince = performance.now();
      }
      signal?.throwIfAborted();
      const ids = window.slice(cache.length, cache.length + TOKENS_AT_ONCE);
      const logits = await this.decoder.read(ids, cache);
      // A model may have more rows than its tokenizer has tokens.
      if (cache.length === window.length) return logits.subarray(0, this.metadata.vocabularySize);
    }
  }
}

/** Lets waiting events run. A timer would be slowed to once a second in a hidden tab. */
function nextTask(): Promise<void> {
  return new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(null);
  });
}
