/** The entry point of disco.js. api.d.ts documents it, and ships as disco.d.ts. */

import { loadGraphModelSync } from "@tensorflow/tfjs-converter";
import * as tf from "@tensorflow/tfjs-core";
import type * as api from "./api";
import { startBackend } from "./backend";
import { Decoder } from "./decoder";
import { ExportFiles } from "./files";
import { LanguageModel } from "./model";
import { Tokenizer } from "./tokenizer";

export const load: typeof api.load = async (baseUrl, options = {}) => {
  const files = new ExportFiles(baseUrl, options);
  const { json, metadata } = await files.model();
  const [backend, tokenizer, weightData] = await Promise.all([
    startBackend(metadata.parameters, options.threads),
    files.tokenizer().then(([vocabulary, config]) => new Tokenizer(vocabulary, config)),
    files.weights(json.weightsManifest),
  ]);
  const specs = tf.io.getWeightSpecs(json.weightsManifest);
  const artifacts = tf.io.getModelArtifactsForJSONSync(json, specs, weightData);
  const graph = loadGraphModelSync({ load: () => artifacts });
  artifacts.weightData = undefined; // the graph keeps `artifacts`, and has its own copy by now
  const decoder = new Decoder(graph);
  return new LanguageModel(decoder, tokenizer, metadata, backend);
};

export const memory: typeof api.memory = () => {
  const { numTensors, numBytes } = tf.memory();
  return { tensors: numTensors, buffers: tf.backend().numDataIds(), bytes: numBytes };
};
