"""Sequences to rows, and rows to batches."""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

IGNORED = -100

Ints: TypeAlias = NDArray[np.int64]
Ids: TypeAlias = NDArray[np.int32]
Flags: TypeAlias = NDArray[np.bool]
Tokens: TypeAlias = NDArray[np.int32]
"""Shape [length, 2]: each token's id and its label."""
Row: TypeAlias = list[Tokens]


@dataclass(frozen=True)
class Batch:
    """Arrays of [rows, width], for a model called with `use_cache=False` and no attention mask."""

    input_ids: Ints
    labels: Ints
    """Unshifted. -100 where masked, on padding, and at the first position of each example."""
    position_ids: Ints
    """From 0 for each example and for the padding, which is what keeps them apart."""


@dataclass(frozen=True)
class Layout:
    """How sequences are arranged in a batch."""

    context_length: int
    packing: bool
    pad_left: bool
    pad_id: int

    def rows(self, sequences: list[Tokens], rng: np.random.Generator | None = None) -> list[Row]:
        """Each sequence once. With `rng`, both a row's members and the rows are shuffled."""
        if rng:
            sequences = [sequences[i] for i in rng.permutation(len(sequences)).tolist()]
        if not self.packing:
            return [[sequence] for sequence in sequences]
        rows = _best_fit(sequences, self.context_length)
        return [rows[i] for i in rng.permutation(len(rows)).tolist()] if rng else rows

    def batch(self, rows: list[Row]) -> Batch:
        used = [sum(map(len, row)) for row in rows]
        width = self.context_length if self.packing else max(used)
        padding = np.full((width, 2), (self.pad_id, IGNORED), np.int32)
        segments: list[Tokens] = []
        for row, length in zip(rows, used, strict=True):
            pad = [padding[length:]] if length < width else []
            segments += pad + row if self.pad_left else row + pad
        lengths = np.fromiter(map(len, segments), np.int64)
        starts = np.cumsum(lengths) - lengths
        ids, labels = np.concatenate(segments).T.astype(np.int64, order="C")
        labels[starts] = IGNORED
        positions = np.arange(len(ids)) - np.repeat(starts, lengths)
        return Batch(*(array.reshape(-1, width) for array in (ids, labels, positions)))


def _best_fit(sequences: list[Tokens], width: int) -> list[Row]:
    """Longest first, each into the fullest row that has room."""
    rows: list[Row] = []
    rooms: list[int] = []  # the sorted keys of `open_rows` that have a row
    open_rows: defaultdict[int, list[Row]] = defaultdict(list)
    row: Row
    for sequence in sorted(sequences, key=len, reverse=True):
        at = bisect_left(rooms, len(sequence))
        if at == len(rooms):
            room, row = width, []
            rows.append(row)
        else:
            room = rooms[at]
            row = open_rows[room].pop()
            if not open_rows[room]:
                del rooms[at]
        row.append(sequence)
        if room := room - len(sequence):
            if not open_rows[room]:
                insort(rooms, room)
            open_rows[room].append(row)
    return rows
