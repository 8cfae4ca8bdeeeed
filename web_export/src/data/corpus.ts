/** The held-out split, and batches in seeded order: as disco_py.data.stored and .corpus. */

import type { Examples } from "./examples";
import type { Arrangement, Batch, Sequence } from "./packing";
import { Random } from "./random";

const BUFFER_TOKENS = 2 ** 18;
const BUFFER_SEQUENCES = 4096;
const MAX_BLOCKS = 2 ** 16;
const MAX_UNITS = 4096;
const MAX_HELD_SHARE = 0.35;

/** Where the next batch begins. It is plain JSON, to be saved. */
export interface Place {
  epoch: number;
  buffer: number;
  row: number;
}

export const BEGINNING: Place = { epoch: 0, buffer: 0, row: 0 };

const range = (start: number, end: number) =>
  Array.from({ length: end - start }, (_, index) => start + index);

export class Corpus {
  readonly tokens: number;

  /** `numbers` are those of its sequences among all in `examples`. */
  constructor(
    private readonly examples: Examples,
    private readonly arrangement: Arrangement,
    private readonly numbers = range(0, examples.sequences.length),
  ) {
    this.tokens = this.sizeOf(numbers);
  }

  /** The part to train on, and the held-out part if there is enough data to spare one. */
  split(share: number, seed: number): [Corpus, Corpus?] {
    if (!share) return [this];
    const { sequences } = this.examples;
    const size = this.numbers.length;
    const firsts = range(0, MAX_UNITS).map((n) => sequences[Math.floor((n * size) / MAX_UNITS)][2]);
    const cuts = [...new Set([...firsts, size])];
    const units = cuts.slice(1).map((end, index) => range(cuts[index], end));
    const held = choose(
      units.map((unit) => this.sizeOf(unit)),
      share,
      new Random(seed),
    );
    const part = (numbers: number[]) => new Corpus(this.examples, this.arrangement, numbers);
    const side = (isHeld: boolean) => part(units.filter((_, n) => held.has(n) === isHeld).flat());
    if (held.size) return [side(false), side(true)];
    if (size < 4) return [this];
    const cut = size - Math.max(1, Math.floor(size * share));
    return [part(range(0, cut)), part(range(cut, size))];
  }

  /** At most `count` batches from all over the corpus, always the same. */
  sample(batchSize: number, count: number): Batch[] {
    const { arrangement, numbers } = this;
    const wanted = batchSize * count;
    const toFill = Math.ceil((wanted * arrangement.width * numbers.length) / this.tokens);
    const random = new Random(0);
    const spread = this.blocks(arrangement.packing ? toFill : wanted).map(
      ([start, end]) => start + random.below(end - start),
    );
    const rows = arrangement.rows(this.read(spread), new Random(0)).slice(0, wanted);
    return range(0, Math.ceil(rows.length / batchSize)).map((index) =>
      arrangement.batch(rows.slice(index * batchSize, (index + 1) * batchSize)),
    );
  }

  /** Endless batches, reshuffled on every pass, each with the place that follows it. */
  *batches(batchSize: number, seed: number, from: Place): Generator<[Batch, Place], never> {
    let taken: Sequence[][] = [];
    for (let { epoch, buffer, row } = from; ; epoch++, buffer = 0) {
      const buffers = this.buffers(new Random(seed, epoch));
      for (; buffer < buffers.length; buffer++, row = 0) {
        const random = new Random(seed, epoch, buffer);
        const rows = this.arrangement.rows(this.read(buffers[buffer]), random);
        while (row < rows.length) {
          if (taken.push(rows[row++]) < batchSize) continue;
          yield [this.arrangement.batch(taken), { epoch, buffer, row }];
          taken = [];
        }
      }
    }
  }

  /** The places in each of the buffers that make one pass. */
  private buffers(random: Random): number[][] {
    const blocks = random.shuffled(this.blocks(MAX_BLOCKS));
    const byTokens = Math.floor(this.tokens / BUFFER_TOKENS);
    const bySequences = Math.floor(this.numbers.length / BUFFER_SEQUENCES);
    const parts = Math.min(blocks.length, Math.max(byTokens, bySequences, 1));
    const edge = (n: number) =>
      n * Math.floor(blocks.length / parts) + Math.min(n, blocks.length % parts);
    return range(0, parts).map((n) =>
      blocks
        .slice(edge(n), edge(n + 1))
        .sort(([a], [b]) => a - b)
        .flatMap(([start, end]) => range(start, end)),
    );
  }

  /** At most `most` runs of places, of about equal length. */
  private blocks(most: number): [start: number, end: number][] {
    const count = Math.min(most, this.numbers.length);
    const edge = (n: number) => Math.floor((n * this.numbers.length) / count);
    return range(0, count).map((n) => [edge(n), edge(n + 1)]);
  }

  private read(places: number[]): Sequence[] {
    const { ids, labels, sequences } = this.examples;
    return places.map((place) => {
      const [start, length] = sequences[this.numbers[place]];
      const end = start + length;
      return { ids: ids.subarray(start, end), labels: labels.subarray(start, end) };
    });
  }

  /** The tokens of each sequence and of any untrained ones that follow it. */
  private sizeOf(numbers: number[]): number {
    const { sequences, ids } = this.examples;
    const start = (number: number) => sequences[number]?.[0] ?? ids.length;
    return numbers.reduce((sum, number) => sum + start(number + 1) - start(number), 0);
  }
}

/** Which units to hold out; none if whole ones cannot come near `share` of the tokens. */
function choose(sizes: number[], share: number, random: Random): Set<number> {
  const total = sizes.reduce((sum, size) => sum + size);
  const target = share * total;
  const limit = Math.min(1.5 * target, total / 2);
  const order = random.shuffled([...sizes.keys()]);
  const held = new Set<number>();
  let taken = 0;
  for (const unit of order) {
    if (taken >= target || taken + sizes[unit] > limit) continue;
    held.add(unit);
    taken += sizes[unit];
  }
  if (taken >= target / 2) return held;
  const [smallest] = order.filter((unit) => !held.has(unit)).sort((a, b) => sizes[a] - sizes[b]);
  const fits = taken + sizes[smallest] <= Math.max(MAX_HELD_SHARE * total, limit);
  return fits ? held.add(smallest) : new Set();
}
