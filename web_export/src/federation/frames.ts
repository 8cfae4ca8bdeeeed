/** A msgpack header, then any payload in raw chunks: the twin of disco_py.protocol.frames. */

import { decode, encode } from "@msgpack/msgpack";
import { getDotPath, safeParse } from "valibot";
import { DOWN, type Down, type Envelope, ProtocolError, type Up, VERSION } from "./messages";

const MAX_FRAME = 2 ** 20;
const CHUNK = 2 ** 18;
const LIMITS = { maxArrayLength: 4096, maxMapLength: 4096, maxExtLength: 0 };

export function* frames({ message, payload = new Uint8Array() }: Envelope<Up>) {
  const { type, ...fields } = message;
  yield encode({ v: VERSION, type, size: payload.length, ...fields });
  for (let start = 0; start < payload.length; start += CHUNK) {
    yield payload.subarray(start, start + CHUNK);
  }
}

/** Frames in, whole messages out. Whatever the bytes, it throws only `ProtocolError`. */
export class Assembler {
  /** Raised once the model is known. */
  maxPayload = 0;
  private partial: Required<Envelope<Down>> | undefined;
  private filled = 0;

  feed(frame: Uint8Array | string): Envelope<Down> | undefined {
    if (typeof frame === "string") {
      throw new ProtocolError("a text frame was sent where msgpack belongs");
    }
    if (frame.length > MAX_FRAME) throw new ProtocolError("a frame is too large");
    const whole = this.partial;
    if (!whole) {
      const { message, size } = this.parse(frame);
      if (!size) return { message };
      this.partial = { message, payload: new Uint8Array(size) };
      this.filled = 0;
      return;
    }
    if (!frame.length || this.filled + frame.length > whole.payload.length) {
      throw new ProtocolError("a payload is not of the size that was announced");
    }
    whole.payload.set(frame, this.filled);
    this.filled += frame.length;
    if (this.filled < whole.payload.length) return;
    this.partial = undefined;
    return whole;
  }

  private parse(frame: Uint8Array): { message: Down; size: number } {
    let header: unknown;
    try {
      header = decode(frame, LIMITS);
    } catch {
      throw new ProtocolError("a message is not valid msgpack");
    }
    const { v: version, size, ...fields } = Object(header);
    if (!Number.isInteger(version)) throw new ProtocolError("a message has no protocol version");
    if (version !== VERSION) {
      throw new ProtocolError(
        `protocol version ${version} met version ${VERSION}. Reload the page`,
      );
    }
    const { success, output, issues } = safeParse(DOWN, fields, { abortEarly: true });
    if (!success) throw new ProtocolError(`a message has a bad ${getDotPath(issues[0])}`);
    const limit = output.type === "Weights" ? this.maxPayload : 0;
    if (!Number.isInteger(size) || size < 0 || size > limit) {
      throw new ProtocolError(
        `the payload of a ${output.type} message may be at most ${limit} bytes`,
      );
    }
    return { message: output, size };
  }
}
