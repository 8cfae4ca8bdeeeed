"""Writing files and folders so that a reader sees the old state or the new one, never half."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


def write_atomic(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replace `path` with `content`. `mode` holds from the first byte on."""
    draft = _sibling(path)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def folder_atomic(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path`, and all in it, if the block succeeds.

    The caller decides whether what is at `path` may be replaced.
    """
    path = path.resolve()
    draft, old = _sibling(path), _sibling(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        if path.exists():
            path.rename(old)
        draft.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}")
