"""What both systems' processes share: models that are only shapes, and how a server reports."""

import json
import time

import numpy as np

# Layers, width, vocabulary and context of GPT-2 style models.
MODELS = {
    "tiny": (1, 16, 256, 16),
    "2.5M": (3, 48, 50257, 128),
    "82M": (6, 768, 50257, 1024),
}


def shapes(model):
    """The first is the table of tokens."""
    layers, width, vocabulary, context = MODELS[model]
    norm = [[width], [width]]
    linears = [[width, 3 * width], [width, width], [width, 4 * width], [4 * width, width]]
    block = [*norm, *norm, *linears, *([outputs] for _, outputs in linears)]
    return [[vocabulary, width], [context, width], *block * layers, *norm]


def noise(seed, size):
    """A random update. That of a large model repeats, so that many participants fit in memory."""
    return 1e-3 * np.random.default_rng(seed).standard_normal(min(size, 2**20 + 7), np.float32)


def perturb(weights, update, new):
    """Fill the vector `new` with changed weights, as training would."""
    old = weights.reshape(-1)
    for start in range(0, len(old), len(update)):
        part = slice(start, start + len(update))
        np.add(old[part], update[: len(old[part])], out=new[part])
    return new.reshape(weights.shape)


def report(event, **facts):
    """A line for the driver. The monotonic clock is the same in every process."""
    print(json.dumps({"event": event, "time": time.monotonic(), **facts}), flush=True)
