/** Generation, by the same rules as disco_py.model.generate. */

import type { GenerateOptions, Message, Model, ModelInfo, Prompt, Session } from "./api";
import type { Chat } from "./chat";
import { Cache, type Decoder } from "./decoder";
import type { Metadata } from "./files";
import { createSampler, settings } from "./sampling";
import { TextStream, type Tokenizer } from "./tokenizer";

/** A long prompt is read in parts: that bounds memory, skips masked scores and lets a stop in. */
const TOKENS_AT_ONCE = 128;
/** The longest that we keep the event loop waiting, unless one step takes longer. */
const BUSY_MS = 30;

/** Where a session keeps its cache between two generations. */
interface Memory {
  cache?: Cache;
}

interface Encoded {
  ids: number[];
  dropped: number;
  endOfTurn?: number;
}

/** What gives the logits. A tab that trains has its own. */
export type Reader = Pick<Decoder, "backend" | "read" | "rewind" | "dispose">;

export class LanguageModel implements Model {
  readonly info: ModelInfo;
  private readonly sessions = new Set<Memory>();
  private busySince = performance.now();

  constructor(
    private readonly decoder: Reader,
    readonly tokenizer: Tokenizer,
    private readonly chat: Chat | undefined,
    private readonly metadata: Omit<Metadata, "probe">,
    problems: string[],
  ) {
    const { title, parameters, contextLength } = metadata;
    const { name: backend, threads } = decoder.backend;
    this.info = { title, parameters, contextLength, isChat: !!chat, backend, threads, problems };
  }

  generate(prompt: Prompt, options?: GenerateOptions): Promise<string> {
    return joined(this.write(prompt, options));
  }

  stream(prompt: Prompt, options?: GenerateOptions): AsyncGenerator<string, void> {
    return this.write(prompt, options);
  }

  session(): Session {
    const memory: Memory = {};
    this.sessions.add(memory);
    return {
      generate: (prompt, options) => joined(this.write(prompt, options, memory)),
      stream: (prompt, options) => this.write(prompt, options, memory),
      dispose: () => this.close(memory),
    };
  }

  render(messages: readonly Message[]): string {
    return this.requireChat().render(messages);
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
    for (const memory of this.sessions) this.close(memory);
    this.decoder.dispose();
  }

  private close(memory: Memory): void {
    memory.cache?.clear();
    this.sessions.delete(memory);
  }

  private async *write(prompt: Prompt, options: GenerateOptions = {}, memory: Memory = {}) {
    const { maxNewTokens, ...sampling } = settings(options);
    const sample = createSampler(sampling);
    const { contextLength, eosId } = this.metadata;
    const { ids, dropped, endOfTurn } = this.encode(prompt, maxNewTokens);
    options.onPrompt?.({ droppedMessages: dropped, wasCut: ids.length > contextLength });
    let window = this.firstWindow(ids);
    const text = new TextStream(this.tokenizer, window);
    const cache = memory.cache ?? new Cache();
    memory.cache = undefined; // a generation that overlaps this one starts its own
    try {
      this.decoder.rewind(cache, window);
      for (let count = 0; count < maxNewTokens; count++) {
        const id = sample(await this.catchUp(window, cache, options.signal));
        if (id === eosId || id === endOfTurn) break;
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
      if (this.sessions.has(memory) && !memory.cache) memory.cache = cache;
      else cache.clear();
    }
  }

  private encode(prompt: Prompt, maxNewTokens: number): Encoded {
    if (!Array.isArray(prompt)) return { ids: this.tokenizer.encode(prompt as string), dropped: 0 };
    const chat = this.requireChat();
    const { contextLength } = this.metadata;
    const room = contextLength - Math.min(maxNewTokens, contextLength / 2);
    return { ...chat.fit(prompt, room), endOfTurn: chat.endOfTurn() };
  }

  private requireChat(): Chat {
    if (!this.chat) throw new TypeError("This model has no chat template. Give it text.");
    return this.chat;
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
      const ids = window.slice(cache.ids.length, cache.ids.length + TOKENS_AT_ONCE);
      const logits = await this.decoder.read(ids, cache);
      // A model may have more rows than its tokenizer has tokens.
      if (cache.ids.length === window.length) {
        return logits.subarray(0, this.metadata.vocabularySize);
      }
    }
  }
}

async function joined(pieces: AsyncIterable<string>): Promise<string> {
  let text = "";
  for await (const piece of pieces) text += piece;
  return text;
}

/** Lets waiting events run. A timer would be slowed to once a second in a hidden tab. */
export function nextTask(): Promise<void> {
  return new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(null);
  });
}
