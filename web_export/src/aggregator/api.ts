/** Asking the aggregator over HTTP, from a page or its worker. */

import { NO_ANSWER, Unreachable } from "../federation/channel";
import type { Phase } from "../federation/messages";

const LONGEST_PAUSE_MS = 30_000;

/** The aggregator answered, and asking again will not change its mind. */
export class Refused extends Error {
  constructor(
    readonly status: number,
    reason: string,
  ) {
    super(reason);
  }
}

export interface Status {
  phase: Phase;
  /** Rounds finished. */
  round: number;
  rounds: number;
  present: number;
  awaited: number;
}

/** The folders of a finished run, each of which comes as a zip file. */
export type Download = "model" | "adapter" | "web";

export interface RunStatus extends Status {
  downloads: Download[];
}

export type Headers = Record<string, string>;

export async function get(path: string, headers: Headers): Promise<Blob> {
  const unreachable = () => Promise.reject(new Unreachable(NO_ANSWER));
  const response = await fetch(path, { headers }).catch(unreachable);
  if (response.status >= 500) return unreachable(); // as from a proxy, while the aggregator restarts
  const body = await response.blob().catch(unreachable);
  if (!response.ok) throw new Refused(response.status, (await body.text()).slice(0, 500));
  return body;
}

export const getJson = async <T>(path: string, headers: Headers): Promise<T> =>
  JSON.parse(await (await get(path, headers)).text());

export const folderOf = (task: string) => `tasks/${encodeURIComponent(task)}/`;

export const sleep = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));

/** Tries until it works, with pauses that grow and differ, so that tabs return one by one. */
export async function persist<T>(
  attempt: (connected: () => void) => Promise<T>,
  onLost: (reason: string) => void,
): Promise<T> {
  let lostAt: number | undefined;
  for (;;) {
    try {
      return await attempt(() => {
        lostAt = undefined;
      });
    } catch (error) {
      if (!(error instanceof Unreachable)) throw error;
      onLost(`${error.message} Trying again…`);
    }
    lostAt ??= performance.now();
    const pause = Math.min(LONGEST_PAUSE_MS, 250 + (performance.now() - lostAt) / 2);
    await sleep(pause * (0.5 + Math.random() / 2));
  }
}
