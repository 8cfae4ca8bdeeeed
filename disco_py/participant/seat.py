"""What a participant keeps across restarts: its identity, its place in its data, its moments."""

import hashlib
import itertools
import json
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from disco_py.errors import DiscoError
from disco_py.files import read_json, write_atomic
from disco_py.protocol.layout import Vector
from disco_py.runs.checkpoints import Checkpoint, Checkpoints

FORMAT_VERSION = 1
SAVING_SHARE = 0.01  # of the time that may go to saving moments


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
        self.saved = Checkpoints(self.path.with_suffix(""))
        self.next_saving = 0.0

    def save(self, place: dict[str, Any] | None) -> None:
        content = {"version": FORMAT_VERSION, "identity": self.identity, "place": place}
        write_atomic(self.path, json.dumps(content).encode(), 0o600)

    def moments(self) -> Mapping[str, Vector]:
        """The optimizer's, as last saved. Old ones serve far better than none."""
        with suppress(DiscoError):
            if checkpoint := self.saved.latest():
                return checkpoint.arrays
        return {}

    def save_moments(self, round: int, moments: Callable[[], Mapping[str, Vector]]) -> None:
        if (started := time.monotonic()) < self.next_saving:
            return
        with suppress(DiscoError, OSError):  # a full disk is no reason to leave the run
            self.saved.folder.mkdir(0o700, exist_ok=True)
            self.saved.stage(Checkpoint(round, moments(), {}))
            self.saved.commit(round)
        self.next_saving = started + (time.monotonic() - started) / SAVING_SHARE

    def drop_moments(self) -> None:
        shutil.rmtree(self.saved.folder, ignore_errors=True)

    def close(self) -> None:
        self.lock.release()
