"""The participant's half of the codec: an update as integers whose sum is the average update.

A round is two sums. In the first, each participant sends a sketch: its token count, the size of
each tensor's change, and votes for rows of the vocabulary. From their sum the aggregator makes one
plan for all (`planning.py`). In the second, each sends its update as codes on that plan's grid.

Most of a model can be its vocabulary, and in a round the rows of all tokens that were not seen move
almost as one. So a table travels as that common row, plus how the chosen rows differ from it.
What the codes leave out stays with the sender as a residual, and is added to its next update.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from disco_py.protocol.lanes import BLOCK, Integers, Lane, headroom, keystream, zeros
from disco_py.protocol.layout import Layout, TensorInfo, Vector
from disco_py.protocol.recycling import empty_vector
from disco_py.task.schema import Task
from disco_py.task.section import Section

CODE_BITS = 4
FINE_STEP = 2.0**-26  # of 32-bit values: lossless updates, and a table's common row
STATISTIC_STEP = 2.0**-24  # of losses and sizes, in the 64-bit lane
ROWS_PER_ROOT_TOKEN = 60  # distinct tokens grow with about the square root of the text's length
DECOYS = 8  # of every 256 rows get a vote at random, so that no one vote proves a token was used
TABLE_MEMORY = 0.7  # of a table's residual: further training repeats what was not sent


class Plan(Section):
    """The grid on which everyone in a sum encodes."""

    parties: int = Field(ge=1, le=2**17)
    tokens: int = Field(ge=1, lt=2**53)
    """Of all parties together."""
    steps: list[Annotated[float, Field(gt=0, le=2**20)]]
    """What a code of 1 is worth, for each tensor. Empty for lossless updates."""
    rows: list[bytes]
    """For each sparse table, a bitmap of the rows that are sent."""


@dataclass(frozen=True)
class Codec:
    layout: Layout
    mode: Literal["compact", "lossless"]
    round_tokens: int
    """The most tokens that one participant trains on in a round."""

    @classmethod
    def of(cls, task: Task, layout: Layout) -> Self:
        return cls(layout, task.federation.updates, task.round_tokens)

    @property
    def max_payload(self) -> int:
        """No payload in a run of this model is larger."""
        return 4 * self.layout.size + 8 * (2 + self.step_count) + 64

    @property
    def row_count(self) -> int:
        return int(ROWS_PER_ROOT_TOKEN * math.sqrt(self.round_tokens))

    def is_sparse(self, tensor: TensorInfo) -> bool:
        return self.mode == "compact" and tensor.table and 2 * self.row_count < tensor.shape[0]

    @property
    def tables(self) -> list[TensorInfo]:
        return [tensor for tensor in self.layout.tensors if self.is_sparse(tensor)]

    @property
    def step_count(self) -> int:
        return len(self.layout.tensors) if self.mode == "compact" else 0

    def sketch_lanes(self, parties: int) -> list[Lane]:
        """Tokens, summed loss and each tensor's size; then the votes.

        A vote is -1, since a signed lane reaches one further down than up.
        """
        votes = sum(table.shape[0] for table in self.tables)
        return [Lane(2 + self.step_count, 64), Lane(votes, 1 + headroom(parties))]

    def update_lanes(self, parties: int) -> list[Lane]:
        """The codes; then the fine values."""
        if self.mode == "lossless":
            return [Lane(0, 8), Lane(self.layout.size, 32)]
        unsent = sum((table.shape[0] - self.row_count) * table.shape[1] for table in self.tables)
        return [
            Lane(self.layout.size - unsent, CODE_BITS + headroom(parties)),
            Lane(sum(table.shape[1] for table in self.tables), 32),
        ]

    def fits(self, plan: Plan) -> bool:
        """Whether a plan that came over the network is one for this model."""
        return (
            len(plan.steps) == self.step_count
            and [len(rows) for rows in plan.rows] == [(t.shape[0] + 7) // 8 for t in self.tables]
            and all(
                len(_chosen(rows, table)) == self.row_count
                for rows, table in zip(plan.rows, self.tables, strict=True)
            )
        )

    def decode(self, plan: Plan, total: list[Integers]) -> Vector:
        """The update that codes stand for, in float32 operations that round alike everywhere."""
        update = empty_vector(self.layout.size)
        if self.mode == "lossless":
            np.multiply(total[1], np.float32(FINE_STEP), out=update, dtype=np.float32)
            return update
        for part, step, rows, codes, fine in self.pieces(plan, update, total):
            if rows is None:
                np.multiply(codes, step, out=part, dtype=np.float32)
            else:
                part[:] = np.multiply(fine, np.float32(FINE_STEP), dtype=np.float32)
                part[rows] += np.multiply(codes, step, dtype=np.float32).reshape(len(rows), -1)
        return update

    def pieces(
        self, plan: Plan, vector: Vector, summand: list[Integers]
    ) -> Iterator[tuple[Vector, np.float32, NDArray[np.intp] | None, Integers, Integers]]:
        """For each tensor: its values, step, chosen rows if it is sparse, codes and fine values."""
        bitmaps, (codes, fine) = iter(plan.rows), summand
        for (tensor, part), step in zip(self.layout.split(vector), plan.steps, strict=True):
            rows, count, width = None, tensor.size, 0
            if self.is_sparse(tensor):
                rows, width = _chosen(next(bitmaps), tensor), tensor.shape[1]
                part, count = part.reshape(-1, width), len(rows) * width
            yield part, np.float32(step), rows, codes[:count], fine[:width]
            codes, fine = codes[count:], fine[width:]


class Encoder:
    """One update on its way out. It takes over `update`, which ends as the residual."""

    def __init__(self, codec: Codec, update: Vector, tokens: int, private: bool = True) -> None:
        self.codec, self.residual, self.tokens, self.private = codec, update, tokens, private
        self.common: list[Vector] = []

    def sketch(self, loss: float, parties: int) -> list[Integers]:
        """The first summand. `loss` is summed over the tokens."""
        summand = zeros(self.codec.sketch_lanes(parties))
        sizes, votes = [], summand[1]
        for tensor, part in self.codec.layout.split(self.residual) if self.codec.step_count else ():
            if self.codec.is_sparse(tensor):
                part = self._vote(part.reshape(tensor.shape), votes[: tensor.shape[0]])
                votes = votes[tensor.shape[0] :]
            sizes.append(self.tokens * _root_mean_square(part))
        summand[0][:] = [self.tokens, *statistics([loss, *sizes], parties)]
        return summand

    def encode(self, plan: Plan) -> list[Integers]:
        """The second summand: the update times this party's share of the tokens."""
        coarse, wide = lanes = self.codec.update_lanes(plan.parties)
        summand, weight = zeros(lanes), self.tokens / plan.tokens
        coarse_limit, wide_limit = (self._limit(lane, plan) for lane in (coarse, wide))
        if self.codec.mode == "lossless":
            _quantise(self.residual, FINE_STEP / weight, wide_limit, summand[1])
            return summand
        common = iter(self.common)
        for part, step, rows, codes, fine in self.codec.pieces(plan, self.residual, summand):
            if rows is None:
                _quantise(part, float(step) / weight, coarse_limit, codes)
                continue
            _quantise(next(common), FINE_STEP / weight, wide_limit, fine)
            chosen = part[rows]
            _quantise(chosen.reshape(-1), float(step) / weight, coarse_limit, codes)
            part[rows] = chosen
            if self.private:
                part *= np.float32(TABLE_MEMORY)
        return summand

    def _vote(self, table: Vector, votes: Integers) -> Vector:
        """Take the common row out of `table`, vote for the rows farthest from it, return those."""
        count = self.codec.row_count
        mean = (np.einsum("ij->j", table) / len(table)).astype(np.float32)
        distances = np.einsum("ij,ij->i", table, table) - 2 * np.einsum("ij,j->i", table, mean)
        rows = np.sort(np.argpartition(distances, -count)[-count:])
        common = (mean * len(table) - np.einsum("ij->j", table[rows])) / (len(table) - count)
        table -= common
        self.common.append(common)
        if self.private:
            # Keyed by the update itself: secret from everyone else, yet the same for the same seed.
            stream = keystream(hashlib.sha256(distances.tobytes()).digest())
            votes[np.frombuffer(stream.update(bytes(len(table))), np.uint8) < DECOYS] = -1
        votes[rows] = -1
        return table[rows].reshape(-1)

    def _limit(self, lane: Lane, plan: Plan) -> int:
        """This party's share of a lane's range. The shares add up to no more than the range."""
        return ((1 << (lane.bits - 1)) - 1 - plan.parties) * self.tokens // plan.tokens + 1


def statistics(values: list[float], parties: int) -> list[int]:
    """Non-negative numbers in fixed point, capped so that their sum fits in 64 bits."""
    cap = (2**63 - 1) // parties
    return [min(cap, round(max(0.0, min(2.0**64, value)) / STATISTIC_STEP)) for value in values]


def _quantise(values: Vector, step: float, limit: int, codes: Integers) -> None:
    """Write `values / step` to `codes`, and leave in `values` what the codes do not hold."""
    # Above 2^24, float32 could round the limit up.
    bound = np.float32(limit if limit < 2**24 else limit * (1 - 2**-23))
    for start in range(0, len(values), BLOCK):
        block = values[start : start + BLOCK]
        scaled = block / np.float32(step)
        np.rint(scaled.clip(-bound, bound, out=scaled), out=scaled)
        codes[start : start + BLOCK] = scaled
        scaled *= np.float32(step)
        block -= scaled


def _root_mean_square(values: Vector) -> float:
    blocks = (values[start : start + BLOCK] for start in range(0, len(values), BLOCK))
    return math.sqrt(sum(float(np.einsum("i,i->", block, block)) for block in blocks) / len(values))


def _chosen(bitmap: bytes, table: TensorInfo) -> NDArray[np.intp]:
    bits = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=table.shape[0], bitorder="little")
    return np.flatnonzero(bits)
