"""A model as the protocol sees it: one float32 vector, cut into named tensors."""

import hashlib
import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from disco_py.protocol.lanes import keystream
from disco_py.task.section import Section

Vector = NDArray[np.float32]

BYTE_SPREAD = 73.9  # the standard deviation of a uniform byte


class TensorInfo(Section):
    name: str = Field(max_length=256)
    shape: list[Annotated[int, Field(ge=1, le=2**24)]] = Field(min_length=1, max_length=4)
    table: bool = False
    """Whether it has a row for each token of the vocabulary."""
    mean: float = 0.0
    """Of its initial values, as is `spread`, their standard deviation."""
    spread: float = Field(default=0.0, ge=0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layout(Section):
    tensors: list[TensorInfo] = Field(min_length=1, max_length=4096)

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def shapes(self) -> list[tuple[str, list[int], bool]]:
        """What two sides must agree on to exchange vectors."""
        return [(tensor.name, tensor.shape, tensor.table) for tensor in self.tensors]

    def split(self, vector: Vector) -> Iterator[tuple[TensorInfo, Vector]]:
        """Each tensor with its part of `vector`, as a flat view."""
        start = 0
        for tensor in self.tensors:
            yield tensor, vector[start : start + tensor.size]
            start += tensor.size

    def start(self, seed: int) -> Vector:
        """The weights a run starts from. Everyone derives the same bits, so none are downloaded."""
        stream = keystream(hashlib.sha256(f"disco-py start {seed}".encode()).digest())
        weights = np.empty(self.size, np.float32)
        for tensor, part in self.split(weights):
            part[:] = np.frombuffer(stream.update(bytes(tensor.size)), np.uint8)
            part -= np.float32(127.5)
            part *= np.float32(tensor.spread / BYTE_SPREAD)
            part += np.float32(tensor.mean)
        return weights
