/** Starting TensorFlow.js's wasm backend. */

import { getThreadsCount, setThreadsCount, setWasmPaths } from "@tensorflow/tfjs-backend-wasm";
import * as tf from "@tensorflow/tfjs-core";
import { speedUpAttention } from "./attention";

export interface Backend {
  backend: string;
  threads: number;
}

/** In a smaller model, waking the threads for each operation costs more than they save. */
const PARAMETERS_WORTH_THREADS = 30e6;
/** Decoding is bound by memory, which more threads than this only contend for. */
const MOST_THREADS = 4;

/** WebAssembly addresses 4 GB, and holds each float32 weight twice: as loaded, and packed. */
const MOST_PARAMETERS = 450e6;

let started: Promise<Backend> | undefined;

export function startBackend(parameters: number, threads?: number): Promise<Backend> {
  if (parameters > MOST_PARAMETERS) {
    throw new Error(
      `This model has ${Math.round(parameters / 1e6)} million parameters, and WebAssembly's ` +
        `memory holds ${MOST_PARAMETERS / 1e6} million. Use \`disco generate\`, or a smaller model.`,
    );
  }
  const cores = globalThis.navigator?.hardwareConcurrency ?? 1;
  const wanted = threads ?? (parameters < PARAMETERS_WORTH_THREADS ? 1 : MOST_THREADS);
  started ??= startWasm(globalThis.crossOriginIsolated ? Math.max(1, Math.min(wanted, cores)) : 1);
  return started;
}

async function startWasm(threads: number): Promise<Backend> {
  const folder = new URL(".", import.meta.url).href;
  setWasmPaths(folder);
  if (threads === 1) tf.env().set("WASM_HAS_MULTITHREAD_SUPPORT", false);
  if (!(await (threads === 1 ? tf.setBackend("wasm") : startThreaded(threads)))) {
    throw new Error(
      `WebAssembly did not start. Check that the export's .wasm files are in ${folder}, ` +
        "and that this browser allows WebAssembly.",
    );
  }
  speedUpAttention();
  return { backend: "wasm", threads: getThreadsCount() };
}

/** The backend uses at most half of the cores it sees as it starts, so on two it would use one. */
async function startThreaded(threads: number): Promise<boolean> {
  setThreadsCount(threads);
  const cores = { value: 2 * threads, configurable: true };
  Object.defineProperty(navigator, "hardwareConcurrency", cores);
  try {
    return await tf.setBackend("wasm");
  } finally {
    Reflect.deleteProperty(navigator, "hardwareConcurrency");
  }
}
