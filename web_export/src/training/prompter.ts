/**
 * Prompting a model that is still being trained, and so has no export. The training graph has no
 * key-value cache, so each token costs a pass over a whole row.
 */

import * as tf from "@tensorflow/tfjs-core";
import type { GenerateOptions } from "../library/api";
import { LanguageModel, type Reader } from "../library/model";
import type { Tokenizer } from "../library/tokenizer";
import { type Program, Values } from "./program";

export interface Promptable {
  program: Program;
  tokenizer: Tokenizer;
  weights: Float32Array;
}

export async function* continuation(
  { program, tokenizer, weights }: Promptable,
  prompt: string,
  options: GenerateOptions,
): AsyncGenerator<string, void> {
  const { backend, metadata } = program;
  const values = new Values().put(program.weights(weights));
  const reader: Reader = {
    backend,
    async read(ids, cache) {
      const row = new Int32Array(metadata.contextLength);
      const length = cache.ids.push(...ids);
      row.set(cache.ids);
      values.put({
        ids: tf.tensor(row, [1, row.length]),
        positions: tf.tensor(Int32Array.from(row.keys()), [1, row.length]),
        place: tf.tensor(Int32Array.of(length - 1)),
      });
      values.put(program.run("infer", values)).put(program.run("predict", values));
      return (values.get("logits") as tf.Tensor).data<"float32">();
    },
    rewind: (cache) => cache.clear(),
    dispose: () => values.dispose(),
  };
  const model = new LanguageModel(reader, tokenizer, undefined, { ...metadata, title: "" }, []);
  try {
    values.put(program.run("prepare", values));
    yield* model.stream(prompt, options);
  } finally {
    model.dispose();
  }
}
