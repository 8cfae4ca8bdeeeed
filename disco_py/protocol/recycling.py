"""Memory that is used again as soon as nothing refers to it.

Every round drops and makes vectors the size of the model. The allocator hands such blocks back to
the system, and faulting new ones in can take longer than all the arithmetic done on them.
"""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

RECYCLED_FROM = 2**20  # bytes

_spare: deque[NDArray[np.uint8]] = deque(maxlen=2)


def empty_bytes(size: int) -> NDArray[np.uint8]:
    """As `np.empty`: it holds whatever it held last, so write all of it."""
    if size < RECYCLED_FROM:
        return np.empty(size, np.uint8)
    block = None
    for _ in range(len(_spare)):
        with suppress(IndexError):  # another thread was quicker
            if len(candidate := _spare.popleft()) == size:
                block = candidate
                break
            _spare.append(candidate)
    if block is None:
        block = np.empty(size, np.uint8)
    # Made through a memoryview, `lent` is the base of all its views, and so outlives them.
    lent = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lent, _spare.append, block)
    return lent


def release() -> None:
    """Give the spare memory back, once there are no more rounds."""
    _spare.clear()


def empty_vector(length: int) -> NDArray[np.float32]:
    return empty_bytes(4 * length).view(np.float32)
