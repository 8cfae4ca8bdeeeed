/**
 * NumPy's default generator (SeedSequence and PCG64), seeded as disco_py.data.corpus seeds it. With
 * it a tab holds out, and trains on, the very rows that `disco join` would.
 */

const MULTIPLIER = 0x2360ed051fc65da44385df649fccf645n;

export class Random {
  private state = 0n;
  private readonly increment: bigint;
  private spare: number | undefined;

  /** Depends on `keys` alone, which are whole numbers from 0. */
  constructor(...keys: number[]) {
    const words = [keys.length, ...keys].flatMap((key) =>
      key < 2 ** 32 ? [key] : [key % 2 ** 32, Math.floor(key / 2 ** 32)],
    );
    const seed = seedSequence(words).map(BigInt);
    const wide = ([a, b, c, d]: bigint[]) => (b << 96n) | (a << 64n) | (d << 32n) | c;
    this.increment = (wide(seed.slice(4)) << 1n) | 1n;
    this.step();
    this.state += wide(seed);
    this.step();
  }

  shuffled<T>(items: readonly T[]): T[] {
    const order = [...items];
    for (let last = order.length - 1; last > 0; last--) {
      let other: number;
      do other = this.next() & (-1 >>> Math.clz32(last));
      while (other > last);
      [order[last], order[other]] = [order[other], order[last]];
    }
    return order;
  }

  /** From 0 up to `limit`, by Lemire's method. */
  below(limit: number): number {
    while (limit > 1) {
      const product = BigInt(this.next()) * BigInt(limit);
      if (BigInt.asUintN(32, product) >= 2 ** 32 % limit) return Number(product >> 32n);
    }
    return 0;
  }

  /** 32 bits: each half of a 64-bit output in turn. */
  private next(): number {
    const { spare } = this;
    this.spare = undefined;
    if (spare !== undefined) return spare;
    this.step();
    const folded = BigInt.asUintN(64, (this.state >> 64n) ^ this.state);
    const output = (folded | (folded << 64n)) >> (this.state >> 122n);
    this.spare = Number(BigInt.asUintN(32, output >> 32n));
    return Number(BigInt.asUintN(32, output));
  }

  private step(): void {
    this.state = BigInt.asUintN(128, this.state * MULTIPLIER + this.increment);
  }
}

/** Eight well-mixed 32-bit words. */
function seedSequence(entropy: number[]): number[] {
  const folded = (value: number) => (value ^ (value >>> 16)) >>> 0;
  const hasher = (constant: number, multiplier: number) => (value: number) => {
    const keyed = value ^ constant;
    constant = Math.imul(constant, multiplier);
    return folded(Math.imul(keyed, constant));
  };
  const hash = hasher(0x43b0d7e5, 0x931e8875);
  const pool = [0, 1, 2, 3].map((index) => hash(entropy[index] ?? 0));
  for (let source = 0; source < Math.max(4, entropy.length); source++) {
    for (const target of pool.keys()) {
      if (target === source) continue;
      const hashed = hash(source < 4 ? pool[source] : entropy[source]);
      pool[target] = folded(Math.imul(0xca01f9dd, pool[target]) - Math.imul(0x4973f715, hashed));
    }
  }
  return [...pool, ...pool].map(hasher(0x8b51f9dd, 0x58f38ded));
}
