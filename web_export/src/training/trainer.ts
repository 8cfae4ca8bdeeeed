/** Local steps: the twin of disco_py.training.trainer. The arithmetic is all in the graph. */

import * as tf from "@tensorflow/tfjs-core";
import { type Batch, IGNORED } from "../data/packing";
import { split, totalSize } from "../federation/layout";
import { addScores, NO_SCORE, type Score } from "../federation/scores";
import { nextTask } from "../library/model";
import { type Program, Values } from "./program";

const SUMS = /^sum_/;
const MOMENTS = /^(mean|square|momentum)_/;

export class Trainer {
  /** The weights, the sums of their gradients, and the optimizers' moments. */
  readonly state = new Values();
  private readonly prepared = new Values();
  private steps = 0;

  /** A batch of more than `rowsAtOnce` rows is split, which changes no result. */
  constructor(
    readonly program: Program,
    readonly rowsAtOnce: number,
  ) {
    this.state.put(program.zeros(MOMENTS));
  }

  /** Replaces the weights. The moments last. */
  load(weights: Float32Array): void {
    this.prepared.dispose();
    this.state.dispose((name) => name.startsWith("weight_"));
    this.state.put(this.program.weights(weights));
  }

  async weights(): Promise<Float32Array> {
    const { tensors } = this.program.metadata.layout;
    const vector = new Float32Array(totalSize(tensors));
    for (const [index, [, part]] of split(tensors, vector).entries()) {
      part.set(await (this.state.get(`weight_${index}`) as tf.Tensor).data());
    }
    return vector;
  }

  score(batches: Batch[]): Promise<Score> {
    return this.pass(batches, false);
  }

  /** Sets the sums to the gradient of the loss summed over all trained tokens in `batches`. */
  accumulate(batches: Batch[]): Promise<Score> {
    this.state.put(this.program.zeros(SUMS));
    return this.pass(batches, true);
  }

  /** Steps along the mean gradient at `rate` times the peak rates, and returns that one's norm. */
  async apply(tokens: number, rate: number): Promise<number> {
    // This is when memory is fullest, so what the step does not read goes first.
    this.prepared.dispose((name) => !this.program.metadata.stages.update.inputs.includes(name));
    const scalars = new Values().put({
      tokens: tf.scalar(tokens),
      rate: tf.scalar(rate),
      steps: tf.scalar(++this.steps),
    });
    try {
      const { norm, ...next } = this.program.run("update", scalars, this.state, this.prepared);
      this.prepared.dispose();
      this.state.put(next).dispose((name) => SUMS.test(name));
      scalars.put({ norm });
      return (await norm.data())[0];
    } finally {
      scalars.dispose();
    }
  }

  dispose(): void {
    this.state.dispose();
    this.prepared.dispose();
  }

  private async pass(batches: Batch[], learns: boolean): Promise<Score> {
    if (!this.prepared.size) this.prepared.put(this.program.run("prepare", this.state));
    const size = this.rowsAtOnce * this.program.metadata.contextLength;
    let score = NO_SCORE;
    for (const batch of batches) {
      for (let start = 0; start < batch.ids.length; start += size) {
        const [ids, labels, positions] = [batch.ids, batch.labels, batch.positions].map((array) =>
          array.slice(start, start + size),
        );
        const values = new Values();
        const part = this.part({ ids, labels, positions }, values, learns);
        score = addScores(score, await part.finally(() => values.dispose()));
      }
    }
    return score;
  }

  /** Masked positions never reach the head. */
  private async part({ ids, labels, positions }: Batch, values: Values, learns: boolean) {
    const { contextLength, tile } = this.program.metadata;
    const run = (stage: Parameters<Program["run"]>[0]) =>
      this.program.run(stage, values, this.state, this.prepared);
    const grid = (array: Int32Array | Float32Array) =>
      tf.tensor(array, [ids.length / contextLength, contextLength]);
    // A row's first label is always masked, so none is predicted from the row before.
    const places = Int32Array.from(ids.keys()).filter((at) => (labels[at + 1] ?? IGNORED) >= 0);
    if (!places.length) return NO_SCORE;
    values.put({ ids: grid(ids), positions: grid(positions), loss: tf.scalar(0) });
    values.put(run(learns ? "forward" : "infer"));

    const tiles: tf.Tensor[] = [];
    for (let start = 0; start < places.length; start += tile) {
      const own = new Int32Array(tile);
      own.set(places.subarray(start, start + tile));
      values.put({
        places: tf.tensor(own),
        targets: tf.tensor(own.map((at) => Math.max(0, labels[at + 1]))),
        is_counted: tf.tensor(new Float32Array(tile).fill(1, 0, places.length - start)),
      });
      const { loss, expected, ...sums } = run(learns ? "head" : "score");
      values.put(learns ? { loss, [`tile_${tiles.push(expected)}`]: expected } : { loss });
      this.state.put(sums);
      await nextTask();
    }

    if (learns) {
      const sources = new Int32Array(ids.length);
      const isTrained = new Float32Array(ids.length);
      for (const [index, at] of places.entries()) [sources[at], isTrained[at]] = [index, 1];
      values.put({
        expected_rows: tf.tidy(() => tf.gather(tf.concat(tiles), grid(sources))),
        next_ids: grid(ids.map((_, at) => (isTrained[at] ? labels[at + 1] : 0))),
        is_trained: grid(isTrained),
      });
      this.state.put(run("backward"));
    }
    const [total] = await (values.get("loss") as tf.Tensor).data();
    return { total, tokens: places.length };
  }
}
