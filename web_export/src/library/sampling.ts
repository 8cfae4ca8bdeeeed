/** Choosing the next token: temperature, then top-k, then top-p. */

import type { GenerateOptions } from "./api";

interface Sampling {
  temperature: number;
  topK: number;
  topP: number;
  seed: number;
}

/** The options with their defaults, checked. */
export function settings(options: GenerateOptions): Sampling & { maxNewTokens: number } {
  const { maxNewTokens = 100, temperature = 0.8, topK = 0, topP = 0.95 } = options;
  const seed = options.seed ?? Math.floor(Math.random() * 2 ** 32);
  const isCount = (value: number) => Number.isInteger(value) && value >= 0;
  const check = (name: string, value: unknown, isValid: boolean, rule: string) => {
    if (typeof value !== "number" || !isValid) {
      const given = typeof value === "string" ? JSON.stringify(value) : value;
      throw new RangeError(`${name} must be ${rule}, not ${given}.`);
    }
  };
  check("maxNewTokens", maxNewTokens, isCount(maxNewTokens), "a whole number, 0 or more");
  check("temperature", temperature, temperature >= 0 && temperature < Infinity, "0 or more");
  check("topK", topK, isCount(topK), "a whole number, 0 or more");
  check("topP", topP, topP > 0 && topP <= 1, "above 0 and at most 1");
  check("seed", seed, Number.isSafeInteger(seed), "a whole number");
  return { maxNewTokens, temperature, topK, topP, seed };
}

export function createSampler(sampling: Sampling): (logits: Float32Array) => number {
  const { temperature, topK, topP } = sampling;
  const random = seededRandom(sampling.seed);
  return (logits) => {
    const best = likeliest(logits);
    if (temperature === 0) return best;
    const ids = topK > 0 && topK < logits.length ? largest(logits, topK) : undefined;
    const weights = ids ? Float32Array.from(ids, (id) => logits[id]) : logits;
    const index = draw(weights, softmaxWeights(weights, logits[best], temperature), topP, random);
    return ids ? ids[index] : index;
  };
}

function likeliest(logits: Float32Array): number {
  let best = 0;
  let top = -Infinity;
  for (let id = 0; id < logits.length; id++) {
    if (!(logits[id] <= top)) {
      best = id;
      top = logits[id];
      if (!(top < Infinity)) {
        throw new Error("The model's scores are not numbers. Did its training diverge?");
      }
    }
  }
  return best;
}

/** The ids of the `count` largest logits, and of any that tie with the last. */
function largest(logits: Float32Array, count: number): number[] {
  let ids: number[] = [];
  let least = -Infinity;
  let room = 2 * count;
  const prune = () => {
    least = Float32Array.from(ids, (id) => logits[id]).sort()[ids.length - count];
    ids = ids.filter((id) => logits[id] >= least);
    room = 2 * ids.length;
  };
  for (let id = 0; id < logits.length; id++) {
    if (logits[id] >= least && ids.push(id) >= room) prune();
  }
  prune();
  return ids;
}

/** Turns logits into unnormalised probabilities, in place, and returns their sum. */
function softmaxWeights(values: Float32Array, top: number, temperature: number): number {
  let total = 0;
  for (let i = 0; i < values.length; i++) {
    values[i] = Math.exp((values[i] - top) / temperature);
    total += values[i];
  }
  return total;
}

/**
 * Top-p without sorting, which would take longer than a small model does: draw from all tokens,
 * and accept unless the likelier ones already make up `topP`. A refusal rules out that token and
 * all rarer ones, so few draws are needed however small `topP` is.
 */
function draw(weights: Float32Array, total: number, topP: number, random: () => number): number {
  let floor = 0;
  let mass = total;
  for (;;) {
    let chosen = 0;
    let left = random() * mass;
    for (let i = 0; i < weights.length && left >= 0; i++) {
      if (weights[i] > floor) {
        chosen = i;
        left -= weights[i];
      }
    }
    floor = weights[chosen];
    mass = 0;
    // With no branch, which the processor could not predict.
    for (let i = 0; i < weights.length; i++) mass += weights[i] * +(weights[i] > floor);
    if (mass < topP * total) return chosen;
  }
}

/** SplitMix64, as numbers from 0 up to 1. JavaScript's own generator takes no seed. */
function seededRandom(seed: number): () => number {
  let state = BigInt(seed);
  return () => {
    state = BigInt.asUintN(64, state + 0x9e3779b97f4a7c15n);
    let z = BigInt.asUintN(64, (state ^ (state >> 30n)) * 0xbf58476d1ce4e5b9n);
    z = BigInt.asUintN(64, (z ^ (z >> 27n)) * 0x94d049bb133111ebn);
    return Number((z ^ (z >> 31n)) >> 11n) / 2 ** 53;
  };
}
