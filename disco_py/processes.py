"""Child processes that answer requests in JSON lines, and how processes share a machine.

`multiprocessing` would pickle, and would import the user's script again in each child.
"""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from disco_py.errors import DiscoError, explain


class Child:
    """Runs `module`, which calls `answer_requests`. It ends when its parent does, even by kill."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **(environment or {})},
            start_new_session=True,  # Ctrl-C is for the parent to handle
            text=True,
        )

    def ask(self, job: str, **arguments: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            print(json.dumps([job, arguments]), file=self.process.stdin, flush=True)
            reply = json.loads(self.process.stdout.readline())
        except (OSError, ValueError):
            raise DiscoError(
                f"A worker process ended unexpectedly (status {self.process.wait()}). "
                "The machine may be out of memory."
            ) from None
        if "error" in reply:
            raise DiscoError(reply["error"])
        return reply["result"]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in (self.process.stdin, self.process.stdout):
            with suppress(OSError):
                assert pipe
                pipe.close()


def share_cores() -> None:
    """Before torch loads: have its idle threads spin only briefly before they sleep.

    By default they spin for milliseconds, on cores that another process's threads are waiting for.
    With no spin at all, a process that has the machine to itself trains at half the speed.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
        os.environ.setdefault("KMP_BLOCKTIME", "1")


def answer_requests(load: Callable[[], Mapping[str, Callable[..., Any]]]) -> None:
    """The child's side. `load` does the slow imports, and returns the jobs by name."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a stray print must not become a reply
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    share_cores()
    jobs = load()
    while True:
        job, arguments = json.loads(requests.get())
        try:
            reply = {"result": jobs[job](**arguments)}
        except (DiscoError, OSError) as error:
            reply = {"error": explain(error)}
        print(json.dumps(reply), file=replies, flush=True)
