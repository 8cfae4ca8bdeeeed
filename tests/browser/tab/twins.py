"""Calling web_export/test/twins.ts with Python's values."""

from base64 import b64decode, b64encode

import msgpack
import numpy as np
from pydantic import BaseModel

from disco_py.data import Batch
from disco_py.task.schema import Task

ARRAYS = [np.dtype(name) for name in ("i1", "i2", "i4", "i8", "f4")]


class TabError(Exception):
    def __init__(self, kind, message):
        super().__init__(message)
        self.kind = kind


def _plain(value):
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, Batch):
        arrays = {"ids": value.input_ids, "labels": value.labels, "positions": value.position_ids}
        return {name: array.astype("i4") for name, array in arrays.items()}
    return msgpack.ExtType(ARRAYS.index(value.dtype), value.tobytes())


def call(page, name, *arguments):
    packed = b64encode(msgpack.packb(arguments, default=_plain)).decode()
    reply = msgpack.unpackb(
        b64decode(page.evaluate("(all) => twin(...all)", [name, packed])),
        ext_hook=lambda code, content: np.frombuffer(content, ARRAYS[code]).copy(),
    )
    if "kind" in reply:
        raise TabError(**reply)
    return reply["result"]


def use_tokenizer(twin, tokenizer):
    twin("useTokenizer", *(content.decode() for content in tokenizer.files.values()))


def task_with(**sections):
    model = {"preset": "gpt-nano", "context_length": 32}
    return Task.model_validate({"id": "a", "tokenizer": "builtin:demo", "model": model} | sections)
