/** Python's ideas of white space and case, which are not JavaScript's, and the data's errors. */

/** The data is at fault. The message says where, and what to do. */
export class DataError extends Error {}

/** Python can use this, and a tab cannot promise the same result. */
export class Declined extends Error {}

// biome-ignore lint/suspicious/noControlCharactersInRegex: Python counts these four as space
const SPACE = /[\p{White_Space}\x1c-\x1f]/u;

export const isSpace = (character = "") => SPACE.test(character);

export function strip(text: string, isStripped: (character: string) => boolean = isSpace): string {
  let [start, end] = [0, text.length];
  while (start < end && isStripped(text[start])) start++;
  while (start < end && isStripped(text[end - 1])) end--;
  return text.slice(start, end);
}

export const fold = (name: string) => strip(name).toUpperCase().toLowerCase();

export const count = (amount: number, noun: string) =>
  `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;

/** Puts `place` before the message of a `DataError` or `Declined`. */
export function at<T>(place: string, run: () => T): T {
  try {
    return run();
  } catch (error) {
    if (error instanceof DataError || error instanceof Declined) {
      error.message = `${place}: ${error.message}`;
    }
    throw error;
  }
}
