/** The entry point of disco-webgpu.js. */

import type { WebGPUBackend } from "@tensorflow/tfjs-backend-webgpu";
import "@tensorflow/tfjs-backend-webgpu";
import { findBackend } from "@tensorflow/tfjs-core";

export function releaseSpareMemory(): void {
  const { bufferManager } = findBackend("webgpu") as WebGPUBackend;
  const { freeBuffers } = bufferManager as unknown as { freeBuffers: Map<string, GPUBuffer[]> };
  for (const buffers of freeBuffers.values()) {
    for (const buffer of buffers.splice(0)) buffer.destroy();
  }
}
