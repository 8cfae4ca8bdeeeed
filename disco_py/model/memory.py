"""Refusing a task that this machine has no memory for, before any of it is allocated."""

import psutil
import torch

from disco_py.errors import DiscoError
from disco_py.model.device import Hardware
from disco_py.task.schema import PRESETS, Task

# The weight, its gradient and moments; then a round's base, update, residuals and proposal.
BYTES_PER_WEIGHT = 40
BYTES_PER_ACTIVATION = 48  # for each token, layer and unit of width; a lower bound


def training_bytes(task: Task, vocab_size: int) -> int:
    layers, _, width = PRESETS[task.model.preset]
    weights = (vocab_size + task.model.context_length) * width + 12 * layers * width**2
    tokens = task.training.batch_size * task.model.context_length
    return BYTES_PER_WEIGHT * weights + BYTES_PER_ACTIVATION * tokens * layers * width


def check_memory(task: Task, vocab_size: int, hardware: Hardware) -> None:
    needed, total = training_bytes(task, vocab_size), psutil.virtual_memory().total
    if hardware.device.type == "cuda":
        total = torch.cuda.get_device_properties(hardware.device).total_memory
    if needed > total:
        raise DiscoError(
            f'Task "{task.id}" needs at least {needed / 2**30:.1f} GiB of memory, and '
            f"{hardware.device} has {total / 2**30:.1f}. It needs a smaller model.preset, or a "
            "smaller training.batch_size with more training.gradient_accumulation."
        )
