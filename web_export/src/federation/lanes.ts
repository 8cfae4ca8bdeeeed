/** Integers that are added modulo a power of two: the twin of disco_py.protocol.lanes. */

import { chacha20 } from "@noble/ciphers/chacha.js";

export type Narrow = Int8Array | Int16Array | Int32Array;
export type Integers = Narrow | BigInt64Array;

export interface Lane {
  length: number;
  bits: number;
}

/** The bits a sum of `parties` values needs beyond those of one value. */
export const headroom = (parties: number) => 32 - Math.clz32(parties - 1);

const isWhole = ({ bits }: Lane) => [8, 16, 32, 64].includes(bits);
const planeSize = ({ length }: Lane) => Math.ceil(length / 8);
const sizeOf = (lane: Lane) => (isWhole(lane) ? lane.length / 8 : planeSize(lane)) * lane.bits;

export const packedSize = (lanes: Lane[]) => lanes.reduce((sum, lane) => sum + sizeOf(lane), 0);

export const bytesOf = (values: ArrayBufferView) =>
  new Uint8Array(values.buffer, values.byteOffset, values.byteLength);

export function zeros(lanes: Lane[]): Integers[] {
  return lanes.map(({ length, bits }) => {
    if (bits > 32) return new BigInt64Array(length);
    return new (bits > 16 ? Int32Array : bits > 8 ? Int16Array : Int8Array)(length);
  });
}

/** Lanes of 8, 16, 32 or 64 bits as little-endian values; others as one plane for each bit. */
export function pack(lanes: Lane[], summand: Integers[]): Uint8Array {
  const packed = new Uint8Array(packedSize(lanes));
  for (const [lane, values, part] of parts(lanes, summand, packed)) {
    if (isWhole(lane)) part.set(bytesOf(values));
    for (const [bit, plane] of planes(lane, part)) {
      for (let i = 0; i < lane.length; i++) {
        plane[i >> 3] |= (((values as Narrow)[i] >> bit) & 1) << (i & 7);
      }
    }
  }
  return packed;
}

export function unpack(lanes: Lane[], packed: Uint8Array): Integers[] {
  const summand = zeros(lanes);
  for (const [lane, values, part] of parts(lanes, summand, packed)) {
    if (isWhole(lane)) bytesOf(values).set(part);
    for (const [bit, plane] of planes(lane, part)) {
      const worth = bit === lane.bits - 1 ? -(1 << bit) : 1 << bit;
      for (let i = 0; i < lane.length; i++) {
        (values as Narrow)[i] += ((plane[i >> 3] >> (i & 7)) & 1) * worth;
      }
    }
  }
  return summand;
}

/** The first `size` bytes of ChaCha20 with a nonce of zeros. Each key is for one stream only. */
export function keystream(key: Uint8Array, size: number): Uint8Array {
  const stream = new Uint8Array(size);
  return chacha20(key, new Uint8Array(12), stream, stream);
}

/** Adds (`sign` 1) or subtracts (-1) the stream of `key`, read as the lanes' values in turn. */
export function applyMask(summand: Integers[], key: Uint8Array, sign: 1 | -1): void {
  let stream = keystream(
    key,
    summand.reduce((sum, values) => sum + values.byteLength, 0),
  );
  for (const values of summand) {
    const mask = values.slice();
    bytesOf(mask).set(stream.subarray(0, values.byteLength));
    stream = stream.subarray(values.byteLength);
    if (values instanceof BigInt64Array) {
      for (let i = 0; i < values.length; i++) values[i] += BigInt(sign) * (mask[i] as bigint);
    } else {
      for (let i = 0; i < values.length; i++) values[i] += sign * (mask[i] as number);
    }
  }
}

function* parts(lanes: Lane[], summand: Integers[], packed: Uint8Array) {
  let start = 0;
  for (const [index, lane] of lanes.entries()) {
    yield [lane, summand[index], packed.subarray(start, start + sizeOf(lane))] as const;
    start += sizeOf(lane);
  }
}

/** A lane of whole bytes has none. */
function* planes(lane: Lane, part: Uint8Array) {
  for (let bit = 0; !isWhole(lane) && bit < lane.bits; bit++) {
    yield [bit, part.subarray(bit * planeSize(lane))] as const;
  }
}
