/** What a participant is shown of its examples before it joins. */

import type { Sample } from "../aggregator/messages";
import { describeRows, type Examples } from "../data/examples";
import { IGNORED } from "../data/packing";
import { count } from "../data/text";
import type { Vocabulary } from "../data/vocabulary";
import type { Task } from "../federation/task";
import { divide } from "../training/learner";

const SHOWN_ROWS = 3;
const SHOWN_TOKENS = 80;

export function preview(examples: Examples, task: Task, vocabulary: Vocabulary, seed: number) {
  const { ids, labels, rows, counts } = examples;
  const [, heldOut] = divide(examples, task, vocabulary.eosId, seed);
  const summary =
    `${describeRows(counts)}. ${count(counts.tokens, "token")}, of which ` +
    `${counts.trained.toLocaleString("en")} are trained. ` +
    (heldOut
      ? `${count(heldOut.tokens, "token")} will be held out for scoring.`
      : "None is held out.");
  const samples = rows.slice(0, SHOWN_ROWS).map((start, row) => {
    const rowEnd = rows[row + 1] ?? ids.length;
    const end = Math.min(rowEnd, start + SHOWN_TOKENS);
    const sample: Sample = [];
    for (let from = start, to = start; from < end; from = to) {
      const isMasked = labels[from] === IGNORED;
      while (to < end && (labels[to] === IGNORED) === isMasked) to++;
      sample.push({ text: vocabulary.tokenizer.decode([...ids.subarray(from, to)]), isMasked });
    }
    if (end < rowEnd) sample[sample.length - 1].text += " …";
    return sample;
  });
  return { summary, samples };
}
