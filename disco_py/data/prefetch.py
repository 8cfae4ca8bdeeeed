"""Reading ahead of training."""

import atexit
import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from typing import TypeVar

T = TypeVar("T")
EXIT_SECONDS = 1


def prefetched(items: Generator[T, None, None]) -> Iterator[T]:
    """Makes the next item while this one is used, on a thread that barely delays an exit."""
    ready: queue.SimpleQueue[list[T] | BaseException] = queue.SimpleQueue()
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def work() -> None:
        with closing(items), ExitStack() as afterwards:
            afterwards.callback(atexit.unregister, stop)
            while wanted.get():
                try:
                    ready.put([next(items)])
                except StopIteration:
                    ready.put([])
                except BaseException as error:
                    ready.put(error)

    def stop() -> None:
        # Python kills a daemon thread wherever it is, and in native code that aborts the process.
        wanted.put(False)
        thread.join(EXIT_SECONDS)

    thread = threading.Thread(target=work, name="disco-prefetch", daemon=True)
    thread.start()
    atexit.register(stop)
    try:
        wanted.put(True)
        while result := ready.get():
            if isinstance(result, BaseException):
                raise result
            wanted.put(True)
            yield result[0]
    finally:
        wanted.put(False)
