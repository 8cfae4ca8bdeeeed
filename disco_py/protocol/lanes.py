"""Vectors of integers that are added modulo a power of two: their bytes, and masks over them.

A summand is a list of lanes, each with a width of its own. In memory a lane is an array of the
smallest signed type that holds it; what lies above its width is ignored when it is packed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms
from numpy.typing import NDArray

Integers = NDArray[np.signedinteger[Any]]
Bytes = bytes | bytearray | memoryview

BLOCK = 2**18  # values worked on at a time, so that they stay in cache


class Lane(NamedTuple):
    length: int
    bits: int

    @property
    def dtype(self) -> np.dtype[np.signedinteger[Any]]:
        return np.dtype(f"<i{next(size for size in (1, 2, 4, 8) if self.bits <= 8 * size)}")

    @property
    def whole(self) -> bool:
        return self.bits == 8 * self.dtype.itemsize

    @property
    def packed_size(self) -> int:
        return self.length * self.bits // 8 if self.whole else (self.length + 7) // 8 * self.bits


def headroom(parties: int) -> int:
    """The bits a sum of `parties` values needs beyond those of one value."""
    return (parties - 1).bit_length()


def packed_size(lanes: Sequence[Lane]) -> int:
    return sum(lane.packed_size for lane in lanes)


def zeros(lanes: Sequence[Lane]) -> list[Integers]:
    return [np.zeros(lane.length, lane.dtype) for lane in lanes]


def pack(lanes: Sequence[Lane], summand: Sequence[Integers]) -> bytearray:
    """Lanes of 8, 16, 32 or 64 bits as little-endian values; others as one plane for each bit."""
    packed = bytearray(packed_size(lanes))
    for lane, values, out in zip(lanes, summand, _parts(lanes, packed), strict=True):
        if lane.whole:
            out.view(lane.dtype)[:] = values
            continue
        for start in range(0, lane.length, BLOCK):
            block, columns = values[start : start + BLOCK], slice(start // 8, (start + BLOCK) // 8)
            for bit, plane in enumerate(out.reshape(lane.bits, -1)):
                plane[columns] = np.packbits((block & (1 << bit)) != 0, bitorder="little")
    return packed


def add_packed(lanes: Sequence[Lane], total: Sequence[Integers], packed: Bytes) -> None:
    for lane, values, part in zip(lanes, total, _parts(lanes, packed), strict=True):
        if lane.whole:
            values += part.view(lane.dtype)
            continue
        for start in range(0, lane.length, BLOCK):
            block, columns = values[start : start + BLOCK], slice(start // 8, (start + BLOCK) // 8)
            for bit, plane in enumerate(part.reshape(lane.bits, -1)):
                ones = np.unpackbits(plane[columns], count=len(block), bitorder="little")
                block += ones.view(np.int8) * lane.dtype.type(1 << bit)


def signed(lanes: Sequence[Lane], total: list[Integers]) -> list[Integers]:
    """Reduce each value, in place, to the two's complement number that its lane's bits spell."""
    for lane, values in zip(lanes, total, strict=True):
        if not lane.whole:
            half = 1 << (lane.bits - 1)
            values += half
            values &= 2 * half - 1
            values -= half
    return total


def unpack(lanes: Sequence[Lane], packed: Bytes) -> list[Integers]:
    values = zeros(lanes)
    add_packed(lanes, values, packed)
    return signed(lanes, values)


def keystream(key: bytes) -> CipherContext:
    """ChaCha20 from block 0 with a nonce of zeros. Each key is used for one stream only."""
    return Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()


def apply_mask(summand: Sequence[Integers], key: bytes, sign: int) -> None:
    """Add (`sign` 1) or subtract (-1) the stream of `key`, read as the lanes' values in turn."""
    stream, combine = keystream(key), np.add if sign > 0 else np.subtract
    for values in summand:
        for start in range(0, len(values), BLOCK):
            block = values[start : start + BLOCK]
            combine(block, np.frombuffer(stream.update(_ZEROS[: block.nbytes]), block.dtype), block)


_ZEROS = memoryview(bytes(8 * BLOCK))


def _parts(lanes: Sequence[Lane], packed: Bytes) -> list[NDArray[np.uint8]]:
    ends = np.cumsum([lane.packed_size for lane in lanes])
    return np.split(np.frombuffer(packed, np.uint8), ends[:-1])
