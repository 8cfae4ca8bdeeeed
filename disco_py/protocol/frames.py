"""Messages as websocket frames: a msgpack header, then any payload in raw chunks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import msgpack

from disco_py.errors import DiscoError
from disco_py.protocol.lanes import Bytes
from disco_py.protocol.messages import VERSION, Message, ProtocolError, Summand, Weights
from disco_py.protocol.recycling import empty_bytes
from disco_py.task.section import validate

MAX_FRAME = 2**20
CHUNK = 2**18
PING_SECONDS, PING_TIMEOUT_SECONDS = 20, 60
MAX_ITEMS = 4096  # in any list or map of a header


class Payload(Protocol):
    """Bytes that are read by slices, and may lie on disk."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> Bytes: ...


class Buffer(Payload, Protocol):
    def __setitem__(self, part: slice, chunk: bytes, /) -> None: ...


def header(message: Message, size: int = 0) -> bytes:
    fields = {"v": VERSION, "type": type(message).__name__, "size": size, **message.model_dump()}
    return bytes(msgpack.packb(fields))


def frames(message: Message, payload: Bytes = b"") -> Iterator[Bytes]:
    view = memoryview(payload)
    yield header(message, len(view))
    for start in range(0, len(view), CHUNK):
        yield view[start : start + CHUNK]


def in_memory(size: int) -> Buffer:
    return empty_bytes(size).data


class Assembler:
    """Frames in, whole messages out. Whatever the bytes, it raises only `ProtocolError`."""

    def __init__(
        self, kinds: Sequence[type[Message]], allocate: Callable[[int], Buffer] = in_memory
    ) -> None:
        self.kinds = {kind.__name__: kind for kind in kinds}
        self.allocate = allocate
        self.max_payload = 0  # raised once the model is known
        self.partial: tuple[Message, Buffer] | None = None
        self.filled = 0

    def feed(self, frame: bytes | str) -> tuple[Message, Payload] | None:
        if isinstance(frame, str):
            raise ProtocolError("a text frame was sent where msgpack belongs")
        if self.partial is None:
            message, size = self._parse(frame)
            if not size:
                return message, b""
            self.partial, self.filled = (message, self.allocate(size)), 0
            return None
        message, buffer = self.partial
        end = self.filled + len(frame)
        if not self.filled < end <= len(buffer):
            raise ProtocolError("a payload is not of the size that was announced")
        buffer[self.filled : end] = frame
        self.filled = end
        if end < len(buffer):
            return None
        self.partial = None
        return message, buffer

    def _parse(self, frame: bytes) -> tuple[Message, int]:
        try:
            fields = msgpack.unpackb(
                frame, max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS, max_ext_len=0
            )
        except (ValueError, TypeError):
            raise ProtocolError("a message is not valid msgpack") from None
        if not isinstance(fields, dict) or type(version := fields.pop("v", None)) is not int:
            raise ProtocolError("a message has no protocol version")
        if version != VERSION:
            raise ProtocolError(
                f"protocol version {version} met version {VERSION}. "
                "Install the same release of disco-py on both sides"
            )
        name, size = fields.pop("type", None), fields.pop("size", None)
        if not isinstance(name, str) or (kind := self.kinds.get(name)) is None:
            raise ProtocolError("a message is of no known type")
        limit = self.max_payload if kind in (Summand, Weights) else 0
        if type(size) is not int or not 0 <= size <= limit:
            raise ProtocolError(f"the payload of a {name} message may be at most {limit} bytes")
        try:
            return validate(kind, fields, f"a {name} message"), size
        except (DiscoError, RecursionError, TypeError) as error:
            raise ProtocolError(str(error)[:500].rstrip(".")) from None
