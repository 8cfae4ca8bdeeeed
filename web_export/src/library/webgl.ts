/** The entry point of disco-webgl.js. */

import type { MathBackendWebGL } from "@tensorflow/tfjs-backend-webgl";
import "@tensorflow/tfjs-backend-webgl";
import { env, findBackend } from "@tensorflow/tfjs-core";

// Otherwise every new length of the cache compiles new shaders.
env().set("WEBGL_USE_SHAPES_UNIFORMS", true);
// A software renderer gets this far only if it was asked for.
env().set("SOFTWARE_WEBGL_ENABLED", true);

interface Pool {
  freeTextures: Record<string, { texture: WebGLTexture }[]>;
}

export function releaseSpareMemory(): void {
  const backend = findBackend("webgl") as MathBackendWebGL;
  for (const textures of Object.values(
    (backend.getTextureManager() as unknown as Pool).freeTextures,
  )) {
    for (const { texture } of textures.splice(0)) backend.gpgpu.deleteMatrixTexture(texture);
  }
}
