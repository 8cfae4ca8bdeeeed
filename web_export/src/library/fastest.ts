/** Putting a model on the fastest backend that gives the logits it should. */

import { loadGraphModelSync } from "@tensorflow/tfjs-converter";
import type { io } from "@tensorflow/tfjs-core";
import type { BackendName, LoadOptions } from "./api";
import { activate, start } from "./backend";
import { Cache, Decoder } from "./decoder";
import type { Metadata } from "./files";

/** A step reads every weight. A GPU that reads faster than this is taken with no further trial. */
const BYTES_PER_MS_BEYOND_WASM = 25e6;
const TIMED_STEPS = 3;

export async function fastestDecoder(
  names: BackendName[],
  artifacts: io.ModelArtifacts,
  { parameters, probe }: Metadata,
  options: LoadOptions,
): Promise<{ decoder: Decoder; problems: string[] }> {
  const problems: string[] = [];
  let best: { decoder: Decoder; ms: number } | undefined;
  for (const name of names) {
    let decoder: Decoder | undefined;
    try {
      const backend = await start(name, parameters, options);
      activate(backend);
      const graph = loadGraphModelSync({ load: () => artifacts });
      // The converter fuses operations into ones whose attributes depend on the number of tokens.
      decoder = new Decoder(graph, backend, !artifacts.convertedBy);
      await verify(decoder, probe);
      const ms = best || name !== names.at(-1) ? await msPerToken(decoder) : 0;
      if (!best || ms < best.ms) [best, decoder] = [{ decoder, ms }, best?.decoder];
    } catch (error) {
      problems.push(`${name}: ${error instanceof Error ? error.message : error}`);
    }
    decoder?.dispose();
    if (best && best.ms < (4 * parameters) / BYTES_PER_MS_BEYOND_WASM) break;
  }
  if (!best) throw new Error(`The model cannot run. ${problems.join(" ")}`);
  return { decoder: best.decoder, problems };
}

/** A GPU may lack precision or memory, and then gives wrong numbers rather than an error. */
async function verify(decoder: Decoder, probe: Metadata["probe"]): Promise<void> {
  const cache = new Cache();
  try {
    if (probe.ids.length > 1) await decoder.read(probe.ids.slice(0, -1), cache);
    const logits = await decoder.read(probe.ids.slice(-1), cache);
    const error = Math.max(...probe.tokens.map((id, i) => Math.abs(logits[id] - probe.logits[i])));
    if (!(error <= 5e-3 + 1e-4 * Math.max(...probe.logits.map(Math.abs)))) {
      throw new Error(`Its logits are off by ${error.toPrecision(2)}.`);
    }
  } finally {
    cache.clear();
  }
}

async function msPerToken(decoder: Decoder): Promise<number> {
  const cache = new Cache();
  try {
    let least = Infinity; // a first step may compile shaders
    for (let step = 0; step < TIMED_STEPS; step++) {
      const start = performance.now();
      await decoder.read([0], cache);
      least = Math.min(least, performance.now() - start);
    }
    return least;
  } finally {
    cache.clear();
  }
}
