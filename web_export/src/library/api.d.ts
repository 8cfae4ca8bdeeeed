/** Runs a model that `disco export` wrote, in a page, a worker or Node. */

export interface LoadOptions {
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
  /** Called with each new token's id, before its text is yielded. */
  onToken?: (id: number) => void;
}

export interface ModelInfo {
  title: string;
  parameters: number;
  /** Most tokens the model sees at once. */
  contextLength: number;
  backend: string;
  threads: number;
}

export interface Tokenizer {
  /** The ids of a prompt, with the special tokens that the tokenizer itself adds. */
  encode(text: string): number[];
  decode(ids: readonly number[]): string;
}

export interface Model {
  readonly info: ModelInfo;
  readonly tokenizer: Tokenizer;
  /** The text that follows `prompt`. */
  generate(prompt: string, options?: GenerateOptions): Promise<string>;
  /** The same text in pieces, none of which ends inside a character. */
  stream(prompt: string, options?: GenerateOptions): AsyncGenerator<string, void>;
  /** The score of each token of the vocabulary as the next after a text or after token ids. */
  logits(prompt: string | readonly number[]): Promise<Float32Array>;
  /** Frees the weights. */
  dispose(): void;
}

/** Loads the export whose folder is at `baseUrl`. Under Node that may also be a path. */
export function load(baseUrl: string | URL, options?: LoadOptions): Promise<Model>;

/** What all loaded models hold now. */
export function memory(): { tensors: number; buffers: number; bytes: number };
