"""CUDA graphs. A small model's step is a thousand tiny kernels, and launching them is its cost."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from weakref import WeakSet

import torch
from torch import Tensor

WARM_UP = 2  # calls that run as usual, so that whatever is made on first use exists
MAX_GRAPHS = 2

_Captured = tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]
_LIVE: defaultdict[torch.device, WeakSet[torch.cuda.CUDAGraph]] = defaultdict(WeakSet)


class Replayed:
    """Calls `function`, or on CUDA replays what it did for inputs of the same shapes.

    `function` must not wait for the device, nor branch on the values in its tensors.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function, self.device = function, device
        self.calls: Counter[object] = Counter()
        self.graphs: dict[object, _Captured] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        self.calls[shapes] += 1
        if shapes not in self.graphs:
            on_device = [tensor.to(self.device) for tensor in inputs]
            ready = self.calls[shapes] > WARM_UP and len(self.graphs) < MAX_GRAPHS
            if self.device.type != "cuda" or not ready:
                return self.function(*on_device)
            self.graphs[shapes] = _capture(self.function, on_device)
        graph, slots, output = self.graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor, non_blocking=True)
        graph.replay()
        return output.clone()


def _capture(function: Callable[..., Tensor], slots: list[Tensor]) -> _Captured:
    graph, device = torch.cuda.CUDAGraph(), slots[0].device
    # Graphs run one at a time and their results are copied out, so all can share scratch memory.
    pool = next((other.pool() for other in _LIVE[device]), None)
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, pool, _stream(device), capture_error_mode="thread_local"),
    ):
        output = function(*slots)
    _LIVE[device].add(graph)
    return graph, slots, output


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
