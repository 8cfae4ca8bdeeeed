"""A TCP proxy on loopback that counts bytes, and can make each connection a slow, distant link."""

import asyncio
import bisect
import threading
import time
from contextlib import suppress


class Proxy:
    """`rate` is in bytes a second, for each direction of each connection. `delay` is one way."""

    def __init__(self, target, rate=None, delay=0.0):
        self.target, self.rate, self.delay = target, rate, delay
        self.timeline = [(0.0, 0)]  # the time, and the bytes until then in both directions
        self.listening = threading.Event()
        self.thread = threading.Thread(target=asyncio.run, args=(self._serve(),), daemon=True)

    def __enter__(self):
        self.thread.start()
        self.listening.wait()
        return self

    def __exit__(self, *_):
        self.loop.call_soon_threadsafe(self.stop.set)
        self.thread.join()

    def bytes_until(self, moment):
        return self.timeline[bisect.bisect(self.timeline, moment, key=lambda e: e[0]) - 1][1]

    async def _serve(self):
        self.loop, self.stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0, limit=2**20)
        self.port = server.sockets[0].getsockname()[1]
        self.listening.set()
        await self.stop.wait()
        server.close()

    async def _relay(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            answers, requests = await asyncio.open_connection("127.0.0.1", self.target, limit=2**20)
            await asyncio.gather(self._pump(reader, requests), self._pump(answers, writer))
        writer.close()

    async def _pump(self, reader, writer):
        free_at = 0.0  # when the link will have sent all that it has been given
        while chunk := await reader.read(2**14 if self.rate else 2**20):
            now = time.monotonic()
            self.timeline.append((now, self.timeline[-1][1] + len(chunk)))
            if self.rate:
                free_at = max(free_at, now) + len(chunk) / self.rate
                self.loop.call_at(free_at + self.delay, _deliver, writer, chunk)
                await asyncio.sleep(free_at - now - 0.05)  # a short queue keeps the link busy
            else:
                writer.write(chunk)
                await writer.drain()
        self.loop.call_at(max(free_at, time.monotonic()) + self.delay + 0.001, writer.close)


def _deliver(writer, chunk):
    if not writer.is_closing():
        writer.write(chunk)
