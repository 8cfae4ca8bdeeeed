"""CUDA graphs. A small model's step is a thousand tiny kernels, and launching them is its cost."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP = 2  # calls that run as usual, so that whatever is made on first use exists
MAX_GRAPHS = 2


class Replayed:
    """Calls `function`, or on CUDA replays what it did for inputs of the same shapes.

    `function` must not wait for the device, nor branch on the values in its tensors.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function, self.device = function, device
        self.calls: Counter[object] = Counter()
        self.graphs: dict[object, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        self.calls[shapes] += 1
        if shapes not in self.graphs:
            on_device = [tensor.to(self.device) for tensor in inputs]
            ready = self.calls[shapes] > WARM_UP and len(self.graphs) < MAX_GRAPHS
            if self.device.type != "cuda" or not ready:
                return self.function(*on_device)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(self.device):
                stream = torch.cuda.Stream()
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self.graphs[shapes] = graph, on_device, self.function(*on_device)
        graph, slots, output = self.graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor, non_blocking=True)
        graph.replay()
        return output.clone()
