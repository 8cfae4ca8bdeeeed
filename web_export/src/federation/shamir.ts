/** Shamir's secret sharing over 2^255 - 19: the dealer's half of disco_py.protocol.shamir. */

import { bytesToNumberLE, numberToBytesLE, randomBytes } from "@noble/curves/utils.js";

const PRIME = 2n ** 255n - 19n;
export const SIZE = 32;

/** From twice the bytes it needs, so that the remainder has no bias to speak of. */
const randomElement = () => bytesToNumberLE(randomBytes(2 * SIZE)) % PRIME;

export const newSecret = () => numberToBytesLE(randomElement(), SIZE);

/** A share for each holder (numbered from 0), in their order. */
export function splitSecret(secret: Uint8Array, threshold: number, holders: number[]) {
  const coefficients = Array.from({ length: threshold - 1 }, randomElement);
  coefficients.push(bytesToNumberLE(secret));
  return holders.map((holder) => {
    const value = coefficients.reduce((sum, next) => sum * BigInt(holder + 1) + next, 0n);
    return numberToBytesLE(value % PRIME, SIZE);
  });
}
