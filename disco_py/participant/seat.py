"""What a participant keeps across restarts: its identity in a run, and its place in its data."""

import hashlib
import itertools
import json
import secrets
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from disco_py.files import read_json, write_atomic

FORMAT_VERSION = 1


class Seat:
    """The first seat for these `keys` that no running participant holds."""

    def __init__(self, folder: Path, *keys: object) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        name = hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:32]
        for number in itertools.count():
            self.path = folder / f"{name}-{number}.json"
            self.lock = FileLock(self.path.with_suffix(".lock"), blocking=False, thread_local=False)
            try:
                self.lock.acquire()
                break
            except Timeout:
                continue
        saved = read_json(self.path, FORMAT_VERSION) if self.path.exists() else {}
        self.identity: str = saved.get("identity") or secrets.token_hex(16)
        self.place: dict[str, Any] | None = saved.get("place")
        self.save(self.place)

    def save(self, place: dict[str, Any] | None) -> None:
        content = {"version": FORMAT_VERSION, "identity": self.identity, "place": place}
        write_atomic(self.path, json.dumps(content).encode(), 0o600)

    def close(self) -> None:
        self.lock.release()
