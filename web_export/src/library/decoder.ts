/** Feeding the exported graph: tokens and a key-value cache in, logits and a longer cache out. */

import type { GraphModel } from "@tensorflow/tfjs-converter";
import * as tf from "@tensorflow/tfjs-core";
import { activate, type Backend } from "./backend";
import { type Run, record } from "./replay";

/** Added to the score of a later position. Not -Infinity, which GPU backends may turn into NaN. */
const HIDDEN = -1e30;

/** What the model remembers of the tokens it has read. Its owner must `clear` it. */
export class Cache {
  ids: number[] = [];
  tensors: tf.Tensor[] = [];

  clear(): void {
    tf.dispose(this.tensors);
    this.tensors = [];
    this.ids = [];
  }
}

export class Decoder {
  private readonly emptyShapes: number[][];
  private readonly run: Run;
  private replay: Run | undefined;
  private disposed = false;

  constructor(
    private readonly graph: GraphModel<tf.io.IOHandlerSync>,
    readonly backend: Backend,
    /** Steps differ only in their lengths, so they can if no kernel's attributes depend on those. */
    private readonly canReplay: boolean,
  ) {
    const past = graph.inputs.filter(({ name }) => name.startsWith("past_"));
    const names = ["input_ids", "position_ids", "attention_mask", ...past.map(({ name }) => name)];
    const outputs = ["logits", ...past.map(({ name }) => name.replace("past_", "present_"))];
    this.emptyShapes = past.map(({ shape = [] }) => shape.map((size) => Math.max(size, 0)));
    this.run = (inputs) => {
      const named = Object.fromEntries(names.map((name, index) => [name, inputs[index]]));
      return graph.execute(named, outputs) as tf.Tensor[];
    };
  }

  /** Adds `ids` to `cache`, and returns the logits of the token after them. */
  async read(ids: readonly number[], cache: Cache): Promise<Float32Array> {
    if (this.disposed) throw new Error("This model was disposed of. Load it again.");
    activate(this.backend);
    const [logits, ...present] = tf.tidy(() => {
      const past = cache.ids.length
        ? cache.tensors
        : this.emptyShapes.map((shape) => tf.zeros(shape));
      return this.step([...tokenInputs(ids, cache.ids.length), ...past]);
    });
    tf.dispose(cache.tensors);
    cache.tensors = present;
    cache.ids.push(...ids);
    try {
      return await logits.data<"float32">();
    } finally {
      logits.dispose();
      this.backend.releaseSpareMemory?.();
    }
  }

  /** Keeps what `cache` knows of the start of `ids`. The last one is always left to read. */
  rewind(cache: Cache, ids: readonly number[]): void {
    const shared = ids.findIndex(
      (id, index) => id !== cache.ids[index] || index === ids.length - 1,
    );
    if (shared === cache.ids.length) return;
    activate(this.backend);
    const kept = shared ? cache.tensors.map((x) => tf.slice(x, 0, [-1, -1, shared, -1])) : [];
    cache.clear();
    Object.assign(cache, { ids: ids.slice(0, shared), tensors: kept });
  }

  dispose(): void {
    if (!this.disposed) this.graph.dispose();
    this.backend.releaseSpareMemory?.();
    this.disposed = true;
  }

  private step(inputs: tf.Tensor[]): tf.Tensor[] {
    if (!this.canReplay) return this.run(inputs);
    if (this.replay) return this.replay(inputs);
    const { outputs, replay } = record(this.run, inputs);
    this.replay = replay;
    return outputs;
  }
}

function tokenInputs(ids: readonly number[], start: number): tf.Tensor[] {
  const total = start + ids.length;
  const positions = Int32Array.from(ids, (_, index) => start + index);
  const mask = new Float32Array(ids.length * total);
  for (const [row, position] of positions.entries()) {
    mask.fill(HIDDEN, row * total + position + 1, (row + 1) * total);
  }
  return [
    tf.tensor(Int32Array.from(ids), [1, ids.length], "int32"),
    tf.tensor(positions, [1, ids.length], "int32"),
    tf.tensor(mask, [1, 1, ids.length, total]),
  ];
}
