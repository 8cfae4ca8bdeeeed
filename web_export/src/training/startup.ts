/** Finding a backend, and a number of rows at once, with which a real step gives PyTorch's result. */

import * as tf from "@tensorflow/tfjs-core";
import { getJson, type Headers, Refused } from "../aggregator/api";
import { messageOf } from "../aggregator/messages";
import { IGNORED } from "../data/packing";
import { Declined } from "../data/text";
import { startWeights } from "../federation/layout";
import { meanLoss } from "../federation/scores";
import type { LoadOptions } from "../library/api";
import { candidates, start } from "../library/backend";
import { ExportFiles } from "../library/files";
import { plan } from "./budget";
import { FORMAT_VERSION, type Metadata, Program } from "./program";
import { Trainer } from "./trainer";

/** Weights times tokens of a batch. Below it, threads or a GPU cost more than they save. */
const WORK_WORTH_HELP = 2e8;
/** The library chooses by a model's size, and gives one of this size all the help there is. */
const LARGE = 1e8;
const TOLERANCE = 0.01;

export interface Description {
  json: tf.io.ModelJSON;
  metadata: Metadata;
}

/** The aggregator traces the graph when it is first asked for, which takes some seconds. */
export async function describeGraph(folder: string, headers: Headers): Promise<Description> {
  const json = await getJson<tf.io.ModelJSON>(`${folder}model.json`, headers).catch((error) => {
    throw error instanceof Refused && error.status === 422 ? new Declined(error.message) : error;
  });
  const metadata = json.userDefinedMetadata?.disco as Metadata;
  if (metadata.version !== FORMAT_VERSION) throw new Error("The aggregator was updated. Reload.");
  return { json, metadata };
}

/** The graph with its frozen weights, which the browser's cache keeps. */
export async function download(folder: string, { json }: Description, options: LoadOptions) {
  const shards = await new ExportFiles(folder, options).weights(json.weightsManifest);
  const specs = tf.io.getWeightSpecs(json.weightsManifest);
  return tf.io.getModelArtifactsForJSONSync(json, specs, shards);
}

export async function startTrainer(
  artifacts: tf.io.ModelArtifacts,
  metadata: Metadata,
  batchSize: number,
  limit: number,
  options: Pick<LoadOptions, "backend" | "threads">,
): Promise<Trainer> {
  const work = metadata.parameters * batchSize * metadata.contextLength;
  const size = work < WORK_WORTH_HELP ? 0 : LARGE;
  const problems = [];
  for (const name of await candidates(size, options)) {
    let program: Program | undefined;
    try {
      program = new Program(artifacts, metadata, await start(name, size, options));
      const { rows } = plan(metadata, batchSize, limit, name !== "wasm");
      const trainer = new Trainer(program, await mostRows(program, rows));
      artifacts.weightData = undefined; // the graph keeps `artifacts`, and has its own copy by now
      return trainer;
    } catch (error) {
      program?.dispose();
      problems.push(`${name}: ${messageOf(error)}`);
    }
  }
  throw new Declined(`A trial step failed in this browser. ${problems.join(" ")}`);
}

/** A GPU that is out of memory may throw, or may just give zeros. */
async function mostRows(program: Program, rows: number): Promise<number> {
  try {
    await probe(new Trainer(program, rows));
    return rows;
  } catch (error) {
    if (rows === 1) throw error;
    program.backend.releaseSpareMemory?.();
    return mostRows(program, Math.ceil(rows / 2));
  }
}

async function probe(trainer: Trainer): Promise<void> {
  const { layout, contextLength, probe } = trainer.program.metadata;
  const positions = new Int32Array(trainer.rowsAtOnce * contextLength).map(
    (_, at) => at % contextLength,
  );
  const ids = positions.map((position) => probe.ids[position]);
  const labels = ids.map((id, at) => (positions[at] ? id : IGNORED));
  try {
    trainer.load(startWeights(layout, 0));
    const score = await trainer.accumulate([{ ids, labels, positions }]);
    const errors = [
      meanLoss(score) / probe.loss,
      (await trainer.apply(score.tokens, 1)) / probe.norm,
    ];
    if (!errors.every((ratio) => Math.abs(ratio - 1) < TOLERANCE)) {
      throw new Error("Its loss or gradient is not PyTorch's.");
    }
  } finally {
    trainer.dispose();
  }
}
