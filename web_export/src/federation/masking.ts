/** The participant's half of secure aggregation: the twin of disco_py.protocol.masking. */

import { chacha20poly1305 } from "@noble/ciphers/chacha.js";
import { x25519 } from "@noble/curves/ed25519.js";
import { numberToBytesLE } from "@noble/curves/utils.js";
import { hkdf } from "@noble/hashes/hkdf.js";
import { sha256 } from "@noble/hashes/sha2.js";
import { concatBytes, utf8ToBytes } from "@noble/hashes/utils.js";
import { applyMask, headroom, type Integers } from "./lanes";
import { type Keys, type Of, ProtocolError, SUMS, type Sum } from "./messages";
import { newSecret, SIZE, splitSecret } from "./shamir";

/** More than half of a party and its neighbours. */
const threshold = (neighbourhood: number) => Math.floor(neighbourhood / 2) + 1;

/** How many neighbours each party has, unless there are fewer others than that. */
const degree = (parties: number) => 4 * Math.max(6, headroom(parties));

/** One party in one attempt at a round. It refuses whatever would expose its summands. */
export class Masker {
  private readonly channel = x25519.utils.randomSecretKey();
  private readonly pairSecrets = SUMS.map(newSecret);
  private readonly seeds = SUMS.map(newSecret);
  readonly keys: Keys = {
    channel: x25519.getPublicKey(this.channel),
    masks: this.pairSecrets.map((secret) => x25519.getPublicKey(secret)),
    seeds: this.seeds.map((seed) => sha256(concatBytes(utf8ToBytes("disco-py seed "), seed))),
  };
  private index = 0;
  private parties = 0;
  private neighbours = new Map<number, Keys>();
  private readonly channels = new Map<number, Uint8Array>();
  private readonly held = new Map<number, Uint8Array>();
  private readonly masked = new Map<Sum, Set<number>>();
  private readonly revealed = new Set<Sum>();

  constructor(private readonly floor: number) {}

  get hasShared(): boolean {
    return this.held.size > 0;
  }

  /** A sealed box of shares for each neighbour, in their order. */
  share({ index, parties, neighbours, keys }: Of<"Peers">): Uint8Array[] {
    const holders = [index, ...neighbours];
    const isDistinct = new Set(holders).size === keys.length + 1;
    if (this.hasShared || !isDistinct || neighbours.length !== keys.length) {
      throw new ProtocolError("the list of neighbours is repeated or inconsistent");
    }
    if (neighbours.length < Math.min(parties - 1, degree(parties))) {
      throw new ProtocolError(`${neighbours.length} neighbours are too few to hide among`);
    }
    this.index = index;
    this.parties = parties;
    this.neighbours = new Map(neighbours.map((other, place) => [other, keys[place]]));
    this.check(new Set(holders), parties);
    const shares = this.seeds
      .flatMap((seed, number) => [seed, this.pairSecrets[number]])
      .map((secret) => splitSecret(secret, threshold(holders.length), holders));
    const [own, ...bundles] = holders.map((_, at) => concatBytes(...shares.map((of) => of[at])));
    this.held.set(index, own);
    return neighbours.map((other, place) => {
      const key = agree(this.channel, keys[place].channel, "channel");
      this.channels.set(other, key);
      return chacha20poly1305(key, nonce(index, other)).encrypt(bundles[place]);
    });
  }

  hold(senders: number[], boxes: Uint8Array[]): void {
    for (const [place, sender] of senders.entries()) {
      try {
        const key = this.channels.get(sender) as Uint8Array;
        const bundle = chacha20poly1305(key, nonce(sender, this.index)).decrypt(boxes[place]);
        this.held.set(sender, bundle);
      } catch {
        // The sender's other neighbours may still hold enough shares.
      }
    }
  }

  /** Hides `summand`, in place, for a sum in which the neighbours `among` take part. */
  mask(name: Sum, summand: Integers[], among: number[], parties: number): void {
    if (this.masked.has(name)) throw new ProtocolError(`the ${name} sum was asked for twice`);
    const members = new Set([this.index, ...among]);
    this.check(members, parties);
    this.masked.set(name, members);
    const number = SUMS.indexOf(name);
    applyMask(summand, this.seeds[number], 1);
    for (const [other, { masks }] of this.neighbours) {
      if (!members.has(other)) continue;
      const key = agree(this.pairSecrets[number], masks[number], "mask");
      applyMask(summand, key, this.index < other ? 1 : -1);
    }
  }

  /** For itself and each neighbour in the sum, one share: which depends on who survived. */
  reveal(name: Sum, survivors: number[], parties: number) {
    const members = this.masked.get(name);
    if (!members || this.revealed.has(name)) {
      throw new ProtocolError(`shares of the ${name} sum were asked for twice, or too early`);
    }
    const alive = new Set([this.index, ...survivors].filter((party) => members.has(party)));
    this.check(alive, parties);
    this.revealed.add(name);
    const held = [...this.held].filter(([owner]) => members.has(owner));
    const shares = held.map(([owner, bundle]) => {
      const start = (2 * SUMS.indexOf(name) + (alive.has(owner) ? 0 : 1)) * SIZE;
      return bundle.subarray(start, start + SIZE);
    });
    return { owners: held.map(([owner]) => owner), shares };
  }

  private check(present: Set<number>, claimed: number): void {
    const size = this.neighbours.size + 1;
    const known = [...present].every((party) => party === this.index || this.neighbours.has(party));
    if (!known || present.size < threshold(size)) {
      throw new ProtocolError("a sum includes strangers, or under half of the neighbours");
    }
    // Where everyone is a neighbour this is a count; otherwise it bounds the aggregator's claim.
    const parties = Math.min(claimed, this.parties - (size - present.size));
    if (parties < this.floor) {
      throw new ProtocolError(`a sum of ${parties} parties is below the floor of ${this.floor}`);
    }
  }
}

function agree(secret: Uint8Array, publicKey: Uint8Array, purpose: string): Uint8Array {
  let shared: Uint8Array;
  try {
    shared = x25519.getSharedSecret(secret, publicKey);
  } catch {
    throw new ProtocolError("a public key is not valid");
  }
  return hkdf(sha256, shared, undefined, utf8ToBytes(`disco-py ${purpose}`), 32);
}

function nonce(sender: number, recipient: number): Uint8Array {
  return concatBytes(numberToBytesLE(sender, 6), numberToBytesLE(recipient, 6));
}
