"""Tokenized data on disk: a folder for each combination of data, tokenizer and settings.

An entry holds `entry.json` and three little-endian arrays, which are memory-mapped:

- `tokens`: int32 pairs of id and label, for all kept rows end to end.
- `examples`: int64, where each row starts in `tokens`, then where the last one ends.
- `sequences`: int64 triples for each stretch that is trained as one: its start, its length and
  the number of its row's first sequence. A last triple marks the end.
"""

import json
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from disco_py.data.counts import Counts
from disco_py.data.encode import Examples
from disco_py.errors import DiscoError
from disco_py.files import cache_root, write_atomic

VERSION = 2
"""Raise it whenever the files, or the examples that some input yields, change."""
ARRAYS = {"tokens": ("<i4", 2), "examples": ("<i8", 1), "sequences": ("<i8", 3)}
MANIFEST = "entry.json"
OURS = re.compile(r"tokens-([0-9a-f]{32}|draft-\w{8})")
RESIDENT_BYTES = 8 * 2**20


def folder() -> Path:
    return cache_root() / "data"


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([VERSION, *parts], sort_keys=True).encode())


class Mapped:
    """An array in a file, of which only a few megabytes count toward this process's memory."""

    def __init__(self, path: Path) -> None:
        dtype, width = ARRAYS[path.name]
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._array = np.frombuffer(self._map, dtype).reshape(-1, width)

    def __len__(self) -> int:
        return len(self._array)

    def take(self, ascending: NDArray[np.int64]) -> NDArray[Any]:
        step = RESIDENT_BYTES // self._array.strides[0]
        edges = [0, *np.searchsorted(ascending, range(step, len(self), step)), len(ascending)]
        parts = [self._array[:0]]
        for low, high in pairwise(edges):
            if low < high:
                parts.append(self._array.take(ascending[low:high], axis=0))
                if len(self) > step and hasattr(mmap, "MADV_DONTNEED"):
                    self._map.madvise(mmap.MADV_DONTNEED)
        return np.concatenate(parts)


class Entry:
    """One opened entry. It stays readable if the cache is cleared meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["version"] != VERSION or manifest["sizes"] != _sizes(path):
            raise ValueError("not a whole entry")
        self.counts = Counts(**manifest["counts"])
        self.tokens, self.examples, self.sequences = (Mapped(path / name) for name in ARRAYS)


def load(path: Path) -> Entry | None:
    """The entry at `path`, unless it is missing or damaged."""
    try:
        return Entry(path)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def path_of(key: str) -> Path:
    return folder() / f"tokens-{key}"


def store(key: str, name: str, chunks: Iterable[Examples], counts: Counts) -> Entry:
    """Write an entry, which appears whole or not at all. Reading `chunks` fills in `counts`."""
    path = path_of(key)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix="tokens-draft-", dir=path.parent))
    except OSError as error:
        raise DiscoError(
            f"The cache {path.parent} cannot be written ({error.strerror}). "
            "Set DISCO_CACHE to another folder."
        ) from None
    try:
        _write_arrays(draft, chunks)
        counts.require_trained(name)
        manifest = {"version": VERSION, "name": name, "counts": asdict(counts)}
        write_atomic(
            draft / MANIFEST, json.dumps(manifest | {"sizes": _sizes(draft)}).encode(), 0o600
        )
        if path.exists() and not load(path):
            _remove(path)
        try:
            draft.rename(path)
        except OSError:  # fine if another process has just written the same entry
            if not load(path):
                raise
        return Entry(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_arrays(draft: Path, chunks: Iterable[Examples]) -> None:
    def private(name: str, flags: int) -> int:
        return os.open(name, flags, 0o600)

    with (
        open(draft / "tokens", "xb", opener=private) as tokens,
        open(draft / "examples", "xb", opener=private) as examples,
        open(draft / "sequences", "xb", opener=private) as sequences,
    ):
        offset = written = first = 0
        last_example = -1
        for chunk in chunks:
            starts, lengths = chunk.starts[chunk.trained], chunk.lengths[chunk.trained]
            example_starts = np.append(last_example, chunk.starts[chunk.opens] + offset)
            owner = example_starts[np.cumsum(chunk.opens)][chunk.trained]
            numbers = written + np.searchsorted(owner, owner)
            # A document that began in an earlier chunk has its first sequence there.
            numbers[owner == last_example] = first
            if example_starts[-1] != last_example:
                last_example = example_starts[-1]
                first = written + int(np.searchsorted(owner, last_example))
            tokens.write(chunk.tokens.astype("<i4", copy=False).tobytes())
            examples.write(example_starts[1:].astype("<i8").tobytes())
            sequences.write(
                np.stack([starts + offset, lengths, numbers], 1).astype("<i8").tobytes()
            )
            offset, written = offset + len(chunk.tokens), written + len(starts)
        examples.write(np.array([offset], "<i8").tobytes())
        sequences.write(np.array([offset, 0, written], "<i8").tobytes())
        for file in (tokens, examples, sequences):
            file.flush()
            os.fsync(file.fileno())


def _sizes(path: Path) -> list[int]:
    return [(path / name).stat().st_size for name in ARRAYS]


@dataclass(frozen=True)
class Listing:
    path: Path
    name: str
    tokens: int
    size: int


def entries() -> list[Listing]:
    """What the cache holds, including what an interrupted process left behind."""
    listings = []
    for path in sorted(folder().glob("tokens-*")):
        if OURS.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
            name, tokens, size = "(unfinished)", 0, 0
            with suppress(OSError, ValueError, KeyError, TypeError):
                size = sum(file.stat().st_size for file in path.iterdir())
                manifest = json.loads((path / MANIFEST).read_bytes())
                name, tokens = manifest["name"], manifest["counts"]["tokens"]
            listings.append(Listing(path, name, tokens, size))
    return listings


def clear() -> list[Listing]:
    """Remove every entry and nothing else, and return what was removed."""
    removed = entries()
    for listing in removed:
        _remove(listing.path)
    return removed


def _remove(path: Path) -> None:
    for name in (MANIFEST, *ARRAYS):
        (path / name).unlink(missing_ok=True)
    with suppress(OSError):  # it holds something that is not ours
        path.rmdir()
