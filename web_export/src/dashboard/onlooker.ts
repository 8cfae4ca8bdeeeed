/** In the dashboard's worker: the global model, fetched to be prompted. */

import { folderOf, get, type Headers } from "../aggregator/api";
import { start } from "../library/backend";
import { ExportFiles } from "../library/files";
import { Tokenizer } from "../library/tokenizer";
import { checkMemory } from "../training/budget";
import { Program } from "../training/program";
import type { Promptable } from "../training/prompter";
import { describeGraph, download } from "../training/startup";

export class Onlooker {
  private loaded: Omit<Promptable, "weights"> | undefined;

  constructor(private readonly access: { task: string; headers: Headers; memoryLimit: number }) {}

  async currentModel(): Promise<Promptable> {
    const { task, headers } = this.access;
    this.loaded ??= await this.load(folderOf(task));
    const weights = await get(`${folderOf(task)}weights.bin`, headers);
    return { ...this.loaded, weights: new Float32Array(await weights.arrayBuffer()) };
  }

  private async load(folder: string) {
    const { headers, memoryLimit } = this.access;
    const description = await describeGraph(`${folder}tab/`, headers);
    const { metadata } = description;
    checkMemory(metadata.memory.fixed, memoryLimit);
    const [artifacts, files, backend] = await Promise.all([
      download(`${folder}tab/`, description, { headers }),
      new ExportFiles(`${folder}tokenizer/`, { headers }).tokenizer(),
      start("wasm", metadata.parameters, {}),
    ]);
    const program = new Program(artifacts, metadata, backend);
    artifacts.weightData = undefined;
    return { program, tokenizer: new Tokenizer(...files) };
  }
}
