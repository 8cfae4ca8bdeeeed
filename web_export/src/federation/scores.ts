/** Losses as summands: the twin of disco_py.protocol.scores. */

import type { Integers, Lane } from "./lanes";

export const SCORE_LANES: Lane[] = [{ length: 3, bits: 64 }];
const STATISTIC_STEP = 2 ** -24;
const MAX_LOSS = 1e4;

/** A loss summed over some number of tokens. */
export interface Score {
  total: number;
  tokens: number;
}

export const NO_SCORE: Score = { total: 0, tokens: 0 };

export const addScores = (a: Score, b: Score): Score => ({
  total: a.total + b.total,
  tokens: a.tokens + b.tokens,
});

export const meanLoss = ({ total, tokens }: Score) => total / tokens;

/** Whether a loss rose by more than training ever raises it in a round. NaN counts. */
export const isRuined = (before: number, after: number) =>
  !(after <= before + Math.max(0.5, 0.1 * before));

/** Non-negative numbers in fixed point, capped so that their sum fits in 64 bits. */
export function statistics(values: number[], parties: number): bigint[] {
  const cap = (2n ** 63n - 1n) / BigInt(parties);
  return values.map((value) => {
    const steps = Math.max(0, atMost(2 ** 64, value)) / STATISTIC_STEP;
    const fixed = BigInt(steps % 2 === 0.5 ? Math.floor(steps) : Math.round(steps)); // ties to even
    return fixed < cap ? fixed : cap;
  });
}

export function scoreSummand(heldOut: Score, ruined: boolean, parties: number): Integers[] {
  const [total] = statistics([atMost(MAX_LOSS * heldOut.tokens, heldOut.total)], parties);
  return [BigInt64Array.of(BigInt(heldOut.tokens), total, BigInt(ruined))];
}

/** Unlike `Math.min`, it caps NaN too. */
const atMost = (limit: number, value: number) =>
  Number.isNaN(value) ? limit : Math.min(limit, value);
