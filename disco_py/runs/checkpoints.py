"""Checkpoints: one safetensors file a round, which a rename makes the current one."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from disco_py.errors import DiscoError
from disco_py.protocol.layout import Vector

FORMAT_VERSION = 1
KEPT = 2  # so that damage to the newest loses one round
PIECE = 2**22  # values written at a time


class _DamagedError(DiscoError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    round: int
    arrays: Mapping[str, Vector]
    """The weights, and whatever else the next round needs."""
    notes: Mapping[str, Any]
    """Plain JSON."""

    @property
    def weights(self) -> Vector:
        return self.arrays["weights"]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.staged = folder / "staged.safetensors"

    def paths(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("round-*.safetensors"))

    def latest(self) -> Checkpoint | None:
        paths = self.paths()
        try:
            return read_checkpoint(paths[-1]) if paths else None
        except _DamagedError as error:
            fallback = f"resume from {paths[-2].name}" if len(paths) > 1 else "start over"
            raise DiscoError(
                f"{error} Restore it from a backup, or delete it to {fallback}."
            ) from None

    def stage(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint through to the disk. It counts only once it is committed."""
        facts = json.dumps(
            {"version": FORMAT_VERSION, "round": checkpoint.round, "notes": checkpoint.notes}
        )
        metadata = {"facts": facts, "checksum": _checksum(facts, checkpoint.arrays)}
        try:
            _write_through(self.staged, checkpoint.arrays, metadata)
        except OSError as error:
            self.staged.unlink(missing_ok=True)
            raise unsaved(f"Round {checkpoint.round}", self.folder, error) from None

    def commit(self, round: int) -> None:
        self.staged.replace(self.folder / f"round-{round:07}.safetensors")
        if os.name == "posix":
            sync(self.folder)
        for old in self.paths()[:-KEPT]:
            old.unlink()


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["checksum"] == _checksum(metadata["facts"], arrays):
            facts = json.loads(metadata["facts"])
            if facts["version"] > FORMAT_VERSION:
                raise DiscoError(f"{path} is of a newer format. Upgrade disco-py to read it.")
            return Checkpoint(facts["round"], arrays, facts["notes"])
    except (SafetensorError, KeyError, TypeError, ValueError):
        pass
    raise _DamagedError(f"The checkpoint {path} is damaged.")


def read_weights(path: Path) -> Vector:
    """The weights alone, of a checkpoint that the caller has just written or checked."""
    with safe_open(path, "numpy") as file:
        weights: Vector = file.get_tensor("weights")
    return weights


def unsaved(what: str, place: Path, error: Exception) -> DiscoError:
    cause = getattr(error, "strerror", None) or error
    return DiscoError(
        f"{what} could not be saved in {place} ({cause}). "
        "Earlier rounds are safe: make room, then run the same command again."
    )


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_through(path: Path, arrays: Mapping[str, Vector], metadata: dict[str, str]) -> None:
    """Write a safetensors file to the disk, keeping no large array in the page cache.

    safetensors' own writer fills the cache with the whole file, and takes several times as long.
    """
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, array in arrays.items():
        start, end = end, end + 4 * array.size
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in arrays.values():
            values = array.astype("<f4", casting="equiv", copy=False).ravel()
            for start in range(0, len(values), PIECE):
                file.write(values[start : start + PIECE].data)
                if sys.platform == "linux" and len(values) > PIECE:
                    os.fdatasync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.flush()
        os.fsync(file.fileno())


def _checksum(facts: str, arrays: Mapping[str, Vector]) -> str:
    digest = xxhash.xxh3_128(facts.encode())
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(arrays[name]).data)
    return digest.hexdigest()
