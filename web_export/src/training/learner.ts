/** One party's model and data, a round at a time: the twin of disco_py.training.learner. */

import { Corpus, type Place } from "../data/corpus";
import type { Examples } from "../data/examples";
import { Arrangement, type Batch } from "../data/packing";
import type { GoOn, Learner, Verdict } from "../federation/party";
import { addScores, meanLoss, NO_SCORE, type Score } from "../federation/scores";
import type { Task } from "../federation/task";
import type { Trainer } from "./trainer";

const FINAL_RATE = 0.1;

/** The share of the peak rate at `step` (from 0): a linear rise, a plateau, a linear fall. */
export function rateFactor({ training, federation }: Task, step: number): number {
  const total = federation.rounds * training.steps_per_round;
  const rise = (step + 1) / Math.max(1, training.warmup * total);
  const left = (total - step) / Math.max(1, training.decay * total);
  return Math.min(1, rise, FINAL_RATE + (1 - FINAL_RATE) * left);
}

/** What is trained on, and what is held out. */
export function divide(examples: Examples, { data, model }: Task, eosId: number, seed: number) {
  const padsLeft = data.padding_side === "left";
  const arrangement = new Arrangement(model.context_length, data.packing, padsLeft, eosId);
  return new Corpus(examples, arrangement).split(data.holdout, seed);
}

export class TabLearner implements Learner {
  private readonly heldOut: Batch[];
  private readonly probe: Batch[];
  private readonly batches: ReturnType<Corpus["batches"]>;

  /** The run may raise the rounds of `task`. `place` follows the data as it is used. */
  constructor(
    public task: Task,
    private readonly trainer: Trainer,
    examples: Examples,
    seed: number,
    public place: Place,
    private readonly onStep: (score: Score, seconds: number) => void,
  ) {
    const { batch_size, eval_batches } = task.training;
    const [corpus, heldOut] = divide(examples, task, trainer.program.metadata.eosId, seed);
    this.heldOut = heldOut?.sample(batch_size, eval_batches) ?? [];
    this.probe = corpus.sample(batch_size, 1);
    this.batches = corpus.batches(batch_size, seed, place);
  }

  async train(weights: Float32Array, round: number, goOn: GoOn): Promise<[Float32Array, Score]> {
    const { steps_per_round, gradient_accumulation } = this.task.training;
    this.trainer.load(weights);
    let total = NO_SCORE;
    for (let step = 0; step < steps_per_round; step++) {
      const started = performance.now();
      const number = (round - 1) * steps_per_round + step;
      const batches = Array.from({ length: gradient_accumulation }, () => this.nextBatch());
      const score = await this.trainer.accumulate(batches);
      const norm = await this.trainer.apply(score.tokens, rateFactor(this.task, number));
      if (!Number.isFinite(norm)) {
        throw new Error(`Training diverged at step ${number + 1}. The task's rates are too high.`);
      }
      total = addScores(total, score);
      this.onStep(score, (performance.now() - started) / 1000);
      if (!goOn(step + 1)) break;
    }
    return [await this.trainer.weights(), total];
  }

  async judge(weights: Float32Array): Promise<Verdict> {
    this.trainer.load(weights);
    const heldOut = await this.trainer.score(this.heldOut);
    return { heldOut, probe: meanLoss(await this.trainer.score(this.probe)) };
  }

  private nextBatch(): Batch {
    const [batch, place] = this.batches.next().value;
    this.place = place;
    return batch;
  }
}
