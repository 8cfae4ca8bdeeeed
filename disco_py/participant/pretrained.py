"""Fetching a task's pretrained model from its aggregator: once, resumably, checked by digest."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

import psutil
from filelock import FileLock

from disco_py.errors import DiscoError
from disco_py.files import cache_root
from disco_py.participant.remote import Remote, UnreachableError
from disco_py.task.base import Base, Pin, Pins, pin

BLOCK = 2**20


def folder() -> Path:
    return cache_root() / "pretrained"


def cached_files() -> dict[Path, int]:
    """What has been fetched, whole or in part, with its size."""
    ours = [p for p in folder().glob("*") if re.fullmatch(r"[0-9a-f]{64}(\.part)?", p.name)]
    return {path: path.stat().st_size for path in sorted(ours)}


def fetch_base(remote: Remote, pins: Pins, busy: Callable[[str], None]) -> Base:
    size, memory = sum(each.size for each in pins.values()), psutil.virtual_memory().total
    if size > memory:
        raise DiscoError(
            f"The task's pretrained model is {size / 2**30:.1f} GiB, and this machine has "
            f"{memory / 2**30:.1f} GiB of memory."
        )
    base = {}
    for name, expected in pins.items():
        folder().mkdir(0o700, parents=True, exist_ok=True)
        path = base[name] = folder() / expected.sha256
        with FileLock(path.with_suffix(".lock")):
            if not path.exists() or pin(path) != expected:
                _download(remote, name, expected, path, busy)
    return base


def _download(
    remote: Remote, name: str, expected: Pin, path: Path, busy: Callable[[str], None]
) -> None:
    partial = path.with_suffix(".part")
    with partial.open("ab") as file:
        if (missing := expected.size - file.tell()) > shutil.disk_usage(folder()).free:
            raise DiscoError(f"{folder()} has no room for {missing / 1e6:,.0f} MB of {name}.")
        if missing > 0:
            where = f"tasks/{remote.invitation.task}/base/{name}"
            with remote.open(where, {"Range": f"bytes={file.tell()}-"}) as response:
                if response.status != 206:  # a proxy that knows no ranges sends it all
                    file.truncate(file.seek(0))
                while block := response.read(min(BLOCK, expected.size - file.tell())):
                    file.write(block)
                    if file.tell() % (32 * BLOCK) <= BLOCK:
                        busy(f"fetching {name}: {file.tell() / expected.size:.0%}")
        if file.tell() < expected.size:
            raise UnreachableError(f"The download of {name} was cut short.")
    if pin(partial) != expected:
        partial.unlink()
        raise DiscoError(f"The aggregator's {name} does not match the digest it announced.")
    partial.replace(path)
