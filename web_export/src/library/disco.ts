/** The entry point of disco.js. api.d.ts documents it, and ships as disco.d.ts. */

import * as tf from "@tensorflow/tfjs-core";
import type * as api from "./api";
import { candidates, importPart } from "./backend";
import { fastestDecoder } from "./fastest";
import { ExportFiles } from "./files";
import { LanguageModel } from "./model";
import { Tokenizer } from "./tokenizer";

export const load: typeof api.load = async (baseUrl, options = {}) => {
  const files = new ExportFiles(baseUrl, options);
  const { json, metadata } = await files.model();
  const names = await candidates(metadata.parameters, options);
  const [{ tokenizer, chat }, weightData] = await Promise.all([
    loadTokenizer(files),
    files.weights(json.weightsManifest),
  ]);
  const specs = tf.io.getWeightSpecs(json.weightsManifest);
  const artifacts = tf.io.getModelArtifactsForJSONSync(json, specs, weightData);
  const { decoder, problems } = await fastestDecoder(names, artifacts, metadata, options);
  artifacts.weightData = undefined; // the graph keeps `artifacts`, and has its own copy by now
  return new LanguageModel(decoder, tokenizer, chat, metadata, problems);
};

async function loadTokenizer(files: ExportFiles) {
  const tokenizer = new Tokenizer(...(await files.tokenizer()));
  if (!tokenizer.chatTemplate) return { tokenizer };
  const { Chat } = await importPart<typeof import("./chat")>("chat");
  try {
    return { tokenizer, chat: new Chat(tokenizer.chatTemplate, tokenizer) };
  } catch (cause) {
    throw new Error(`The chat template in tokenizer_config.json cannot be read: ${cause}`);
  }
}

export const memory: typeof api.memory = () => {
  const { state, registry } = tf.engine();
  const buffers = Object.values(registry).reduce((sum, backend) => sum + backend.numDataIds(), 0);
  return { tensors: state.numTensors, buffers, bytes: state.numBytes };
};
