/** Before joining: the task, whether a tab can honour it, and what that would cost. */

import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex } from "@noble/hashes/utils.js";
import { folderOf, get, type Headers } from "../aggregator/api";
import type { Costs } from "../aggregator/messages";
import { given } from "../data/columns";
import { Templates } from "../data/templates";
import { Declined } from "../data/text";
import { Vocabulary } from "../data/vocabulary";
import { Codec } from "../federation/codec";
import { packedSize } from "../federation/lanes";
import type { Layout, Of } from "../federation/messages";
import type { Task } from "../federation/task";
import { checkLayout, plan } from "../training/budget";
import type { Description } from "../training/startup";

/** Of the scripts and wasm, compressed, with a GPU backend's. */
const CODE_BYTES = 0.6e6;
/** The browser's own part of a tab and its worker, with the tokenizer. */
const TAB_BYTES = 100e6;

export const taskOf = (welcome: Of<"Welcome">) => welcome.task as unknown as Task;

/** Throws `Declined` for what can be told from the task alone. */
export function checkTask(task: Task, layout: Layout, memoryLimit: number): void {
  if (task.privacy.dp) {
    throw new Declined(
      "It uses differential privacy, which needs each row's own gradient and a budget that " +
        "outlasts a tab.",
    );
  }
  if (task.model.dropout) throw new Declined("It trains with dropout, which a tab's graph lacks.");
  checkLayout(layout, memoryLimit);
  new Templates(given(task.data.templates));
}

export async function fetchVocabulary(welcome: Of<"Welcome">, headers: Headers) {
  const read = async (name: string) => {
    const file = await get(`${folderOf(taskOf(welcome).id)}tokenizer/${name}`, headers);
    if (bytesToHex(sha256(new Uint8Array(await file.arrayBuffer()))) !== welcome.tokenizer[name]) {
      throw new Error("The aggregator's tokenizer does not match the digests it announced.");
    }
    return { json: JSON.parse(await file.text()), size: file.size };
  };
  const [file, config] = await Promise.all(["tokenizer.json", "tokenizer_config.json"].map(read));
  return { vocabulary: new Vocabulary(file.json, config.json), size: file.size };
}

/** `isUnderWay` if a round has finished, after which the model may have to be fetched whole. */
export function costsOf(
  task: Task,
  { metadata }: Description,
  tokenizerBytes: number,
  isUnderWay: boolean,
  memoryLimit: number,
): Costs {
  const codec = new Codec(task, metadata.layout);
  const parties = task.federation.min_participants;
  const model = isUnderWay ? 4 * codec.size : 0;
  return {
    download: CODE_BYTES + tokenizerBytes + metadata.download + model,
    up: packedSize([...codec.sketchLanes(parties), ...codec.updateLanes(parties)]),
    down: packedSize(codec.updateLanes(1)),
    memory: TAB_BYTES + plan(metadata, task.training.batch_size, memoryLimit).bytes,
  };
}
