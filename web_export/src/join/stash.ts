/**
 * A tab's examples, kept so that a reload can go on. They are encrypted with a key that lasts only
 * as long as the tab, so a shared computer is not left holding anyone's text.
 */

import { decode, encode } from "@msgpack/msgpack";
import { xchacha20poly1305 } from "@noble/ciphers/chacha.js";
import { hexToBytes, managedNonce } from "@noble/ciphers/utils.js";
import { createStore, del, delMany, get, keys, set } from "idb-keyval";
import type { Seat } from "../aggregator/messages";
import type { Examples } from "../data/examples";
import { bytesOf } from "../federation/lanes";

/** What closed tabs left, and no one can read any more, is cleared after this long. */
const KEPT_MS = 7 * 24 * 3600e3;

type Stored = Omit<Examples, "ids" | "labels"> & Record<"ids" | "labels", Uint8Array>;

const store = () => createStore("disco-examples-1", "examples");
const cipher = ({ key }: Seat) => managedNonce(xchacha20poly1305)(hexToBytes(key));

export async function stash(seat: Seat, examples: Examples): Promise<void> {
  const stored: Stored = {
    ...examples,
    ids: bytesOf(examples.ids),
    labels: bytesOf(examples.labels),
  };
  const stale = (await keys<string>(store())).filter((name) => Date.now() - bornAt(name) > KEPT_MS);
  await delMany(stale, store());
  await set(seat.stash, cipher(seat).encrypt(encode(stored)), store());
}

export async function unstash(seat: Seat): Promise<Examples | undefined> {
  try {
    const stored = decode(cipher(seat).decrypt((await get(seat.stash, store())) as Uint8Array));
    const { ids, labels, ...rest } = stored as Stored;
    const integers = (bytes: Uint8Array) => new Int32Array(bytes.slice().buffer);
    return { ...rest, ids: integers(ids), labels: integers(labels) };
  } catch {
    return undefined;
  }
}

export const discard = (seat: Seat) => del(seat.stash, store()).catch(() => {});

/** A name begins with the time at which it was made. */
const bornAt = (name: string) => Number.parseInt(name, 10);
