"""Combining unmasked float32 weights, a block at a time, so memory stays flat."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from disco_py.protocol.frames import Payload
from disco_py.protocol.layout import Vector
from disco_py.protocol.recycling import empty_vector
from disco_py.task.schema import FederationSpec

BLOCK = 2**16


def is_finite(weights: Payload) -> bool:
    return all(np.isfinite(_read(weights, part)).all() for part in _blocks(len(weights) // 4))


def combine(
    spec: FederationSpec, base: Vector, models: Sequence[Payload], tokens: Sequence[int]
) -> Vector:
    """The mean of `models`, which were trained from `base`, by the task's rule."""
    shares = np.array(tokens) / sum(tokens)
    if spec.aggregation == "clipped":
        distances = np.array([_distance(base, model) for model in models])
        radius = np.sort(distances)[(len(models) - 1) // 2]
        shares *= np.minimum(1, radius / np.maximum(distances, 1e-30))
    cut = min(math.ceil(spec.trim * len(models) - 1e-9), (len(models) - 1) // 2)
    mean = empty_vector(len(base))
    for part in _blocks(len(base)):
        out = mean[part]
        if spec.aggregation == "trimmed":
            ordered = np.sort([_read(model, part) for model in models], axis=0)
            ordered[cut : len(models) - cut].mean(axis=0, out=out)
            continue
        # What clipping takes from an update's share goes to the weights it started from.
        out[:] = float(1 - shares.sum()) * base[part] if spec.aggregation == "clipped" else 0
        for model, share in zip(models, shares.tolist(), strict=True):
            out += share * _read(model, part)
    return mean


def _distance(base: Vector, model: Payload) -> float:
    changes = (_read(model, part).astype(np.float64) - base[part] for part in _blocks(len(base)))
    return math.sqrt(sum(np.square(change).sum() for change in changes))


def _blocks(size: int) -> Iterator[slice]:
    return (slice(start, min(size, start + BLOCK)) for start in range(0, size, BLOCK))


def _read(weights: Payload, part: slice) -> Vector:
    return np.frombuffer(weights[4 * part.start : 4 * part.stop], "<f4")
