/** A model as one float32 vector, cut into tensors: the twin of disco_py.protocol.layout. */

import { sha256 } from "@noble/hashes/sha2.js";
import { utf8ToBytes } from "@noble/hashes/utils.js";
import { keystream } from "./lanes";
import type { Layout, TensorInfo } from "./messages";

const BYTE_SPREAD = 73.9;

type Shaped = Pick<TensorInfo, "shape">;

export const sizeOf = ({ shape }: Shaped) => shape.reduce((product, dim) => product * dim, 1);

export const totalSize = (tensors: Shaped[]) => tensors.reduce((sum, t) => sum + sizeOf(t), 0);

/** Each tensor with its part of `vector`, as a view. */
export function split<T extends Shaped>(tensors: T[], vector: Float32Array): [T, Float32Array][] {
  let end = 0;
  return tensors.map((tensor) => {
    end += sizeOf(tensor);
    return [tensor, vector.subarray(end - sizeOf(tensor), end)];
  });
}

/** The weights a run starts from. Everyone derives the same bits, so none are downloaded. */
export function startWeights({ tensors }: Layout, seed: number): Float32Array {
  const weights = new Float32Array(totalSize(tensors));
  weights.set(keystream(sha256(utf8ToBytes(`disco-py start ${seed}`)), weights.length));
  for (const [tensor, part] of split(tensors, weights)) {
    const [scale, mean] = [tensor.spread / BYTE_SPREAD, tensor.mean].map(Math.fround);
    for (let i = 0; i < part.length; i++) part[i] = Math.fround((part[i] - 127.5) * scale) + mean;
  }
  return weights;
}
