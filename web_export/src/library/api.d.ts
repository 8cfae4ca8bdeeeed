/** Runs a model that `disco export` wrote, in a page, a worker or Node. */

export type BackendName = "webgpu" | "webgl" | "wasm";

export interface Message {
  /** "system", "user" or "assistant". */
  role: string;
  content: string;
}

/** A text to continue or, if the model has a chat template, a chat to answer. */
export type Prompt = string | readonly Message[];

export interface LoadOptions {
  /** Default "auto", the fastest that gives the right logits. A named one has no fallback. */
  backend?: BackendName | "auto";
  /** Whether the weights are kept in the browser's Cache Storage. Default true. */
  cache?: boolean;
  /** Sent with each request for a model file, as in `{ Authorization: "Bearer ..." }`. */
  headers?: Record<string, string>;
  /** Called as the weights arrive, with counts of bytes. */
  onProgress?: (progress: { loaded: number; total: number }) => void;
  /** Cancels the download. */
  signal?: AbortSignal;
  /** Most threads to use. Only a cross-origin isolated page gets any; the first load decides. */
  threads?: number;
}

export interface GenerateOptions {
  /** Default 100. */
  maxNewTokens?: number;
  /** Default 0.8. 0 always takes the likeliest token. */
  temperature?: number;
  /** Sample among this many of the likeliest tokens. Default 0, which is all. */
  topK?: number;
  /** Then among the fewest likeliest tokens whose probabilities add up to this. Default 0.95. */
  topP?: number;
  /** The same whole number gives the same text. Default: a random one. */
  seed?: number;
  /** Stops generation, which then throws the signal's reason. */
  signal?: AbortSignal;
  /** Called first, with what was left out so that the prompt fits in the context. */
  onPrompt?: (fit: { droppedMessages: number; wasCut: boolean }) => void;
  /** Called with each new token's id, before its text is yielded. */
  onToken?: (id: number) => void;
}

export interface ModelInfo {
  title: string;
  parameters: number;
  /** Most tokens the model sees at once. */
  contextLength: number;
  /** Whether the model has a chat template. */
  isChat: boolean;
  backend: BackendName;
  threads: number;
  /** Why each backend that was tried and failed did so. */
  problems: string[];
}

export interface Tokenizer {
  /** The ids of a prompt, with the special tokens that the tokenizer itself adds. */
  encode(text: string): number[];
  decode(ids: readonly number[]): string;
}

export interface Writer {
  /** The text that follows `prompt`, or the answer to a chat. */
  generate(prompt: Prompt, options?: GenerateOptions): Promise<string>;
  /** The same text in pieces, none of which ends inside a character. */
  stream(prompt: Prompt, options?: GenerateOptions): AsyncGenerator<string, void>;
}

/** Writes what the model would, but does not read again what a prompt shares with the last text. */
export interface Session extends Writer {
  /** Frees what it remembers. */
  dispose(): void;
}

export interface Model extends Writer {
  readonly info: ModelInfo;
  readonly tokenizer: Tokenizer;
  session(): Session;
  /** The text that the chat template makes of `messages`, up to where the answer starts. */
  render(messages: readonly Message[]): string;
  /** The score of each token of the vocabulary as the next after a text or after token ids. */
  logits(prompt: string | readonly number[]): Promise<Float32Array>;
  /** Frees the weights and every session. */
  dispose(): void;
}

/** Loads the export whose folder is at `baseUrl`. Under Node that may also be a path. */
export function load(baseUrl: string | URL, options?: LoadOptions): Promise<Model>;

/** What all loaded models hold now. */
export function memory(): { tensors: number; buffers: number; bytes: number };
