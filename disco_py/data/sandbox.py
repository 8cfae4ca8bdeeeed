"""Rendering another party's Jinja.

Jinja's own sandbox keeps a template away from Python's internals, but one filter or operator can
still take all of a machine's memory or time, and nothing can interrupt it. So templates are
compiled and run in a process of their own, which ends when it passes a limit.
"""

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from disco_py.data.sources import plain
from disco_py.errors import DiscoError

WORKER = Path(__file__).with_name("sandbox_worker.py")


class Sandbox:
    """Compiled templates: one for each role, or with `chat`, a chat template. Thread-safe."""

    def __init__(self, templates: Mapping[str, str], chat: Mapping[str, Any] | None = None) -> None:
        self._what = "the chat template" if chat else "the task's template"
        self._lock = threading.Lock()
        self._setup = {"templates": templates, "chat": chat}
        self._start()

    def render(self, variables: Mapping[str, Any]) -> dict[str, str]:
        return dict(self._call(variables))

    def render_chat(
        self, messages: list[dict[str, Any]], trained: list[int], tools: Any
    ) -> tuple[str, list[int]]:
        """The text, and start, end, start, end... of the turns numbered in `trained`."""
        text, spans = self._call({"messages": messages, "trained": trained, "tools": tools})
        return text, spans

    def render_prompt(self, messages: list[dict[str, Any]]) -> str:
        """The chat so far, up to where the assistant's next turn begins."""
        return str(self._call({"prompt": messages}))

    def _start(self) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(WORKER)], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        self._stop = weakref.finalize(self, _stop, self._process)
        self.variables: list[str] = self._exchange(self._setup)

    def _call(self, request: Mapping[str, Any]) -> Any:
        with self._lock:
            if not self._stop.alive:
                self._start()
            return self._exchange(request)

    def _exchange(self, request: Mapping[str, Any]) -> Any:
        assert self._process.stdin and self._process.stdout
        message, line = json.dumps(plain(request)).encode() + b"\n", b""
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.write(message)
                self._process.stdin.flush()
                line = self._process.stdout.readline()
        finally:
            if not line:  # also after an interrupt, when the next reply would be a stale one
                self._stop()
        if not line:
            raise DiscoError(f"{self._what} takes too much time or memory, and was stopped.")
        reply = json.loads(line)
        if "error" in reply:
            raise DiscoError(f"{self._what} {reply['error']}")
        return reply["result"]


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(OSError, ValueError):
        process.communicate()
