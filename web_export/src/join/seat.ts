/** A tab's identity and place in a run. They outlast a reload, and end with the tab. */

import { bytesToHex, randomBytes } from "@noble/hashes/utils.js";
import type { Seat } from "../aggregator/messages";
import { discard } from "./stash";

const secret = (bytes: number) => bytesToHex(randomBytes(bytes));

export class Seats {
  current: Seat | undefined;
  private readonly name: string;

  constructor(run: string) {
    this.name = `disco-seat-1 ${run}`;
    this.current =
      withStorage((storage) => JSON.parse(storage.getItem(this.name) ?? "")) ?? undefined;
  }

  take(terms: Pick<Seat, "floor" | "backend">): Seat {
    const stash = `${Date.now()} ${secret(8)}`;
    this.current = { ...terms, identity: secret(16), stash, key: secret(32), isPaused: false };
    this.update({});
    return this.current;
  }

  update(changes: Partial<Seat>): void {
    if (!this.current) return;
    const text = JSON.stringify(Object.assign(this.current, changes));
    withStorage((storage) => storage.setItem(this.name, text));
  }

  async giveUp(): Promise<void> {
    const seat = this.current;
    this.current = undefined;
    withStorage((storage) => storage.removeItem(this.name));
    if (seat) await discard(seat);
  }
}

/** A browser may refuse storage. The tab then works, but starts afresh after a reload. */
function withStorage<T>(use: (storage: Storage) => T): T | undefined {
  try {
    return use(sessionStorage);
  } catch {
    return undefined;
  }
}
