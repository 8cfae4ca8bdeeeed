"""The output head and cross-entropy in one, tiled over the vocabulary.

With 50,000 tokens the head is nearly all of a small model's cost, and most of that is moving logits
through memory. Here a tile of logits is made, exponentiated and summed while it is in cache, and
both gradients are matrix products of those same exponentials. Nothing is ever normalised: the
softmax's divisor goes onto the small operand instead.

Softmax ignores a shift of a row's logits, and two shifts keep bfloat16 accurate when logits lie far
from 0. The head is centred, which removes what all logits share. Each row is shifted by its
target's logit inside the matrix product, before the result is rounded.
"""

import math
import threading
from weakref import WeakValueDictionary

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)  # exp2 is up to four times faster than exp
ALIGN = 32  # rows are padded to a multiple, so few shapes need a kernel compiled
SAFE_SUM = 2.0**80  # a larger sum of exponentials could overflow in the products that follow

# The models that one thread trains in turn, as in a simulation, share one buffer of exponentials.
_BUFFERS: WeakValueDictionary[tuple[int, torch.device, torch.dtype], Tensor] = WeakValueDictionary()


class TiledCrossEntropy:
    """Summed cross-entropy of `hidden @ weight.T`. Keeps its buffers from one call to the next."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.weight = weight
        vocabulary, width = weight.shape
        on_cpu = weight.device.type == "cpu"
        self.tile = 4096 if on_cpu else vocabulary
        budget = (100 if on_cpu else 1024) * 2**20
        self.max_rows = max(256, budget // (vocabulary * dtype.itemsize) // ALIGN * ALIGN)
        # Past `width`, a column of ones meets each row's shift; the rest is alignment.
        self.head = weight.new_zeros(vocabulary, width + (2 if on_cpu else 8), dtype=dtype)
        self.head[:, width] = 1
        self.buffer, self.copied = self.head.new_empty(0), False

    @torch.no_grad()
    def __call__(
        self, hidden: Tensor, targets: Tensor, grad_scale: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and the gradient of `grad_scale` times it with respect to `hidden`.

        The weight's gradient is added to `weight.grad`, if it has one. Without `grad_scale` no
        gradient is computed.
        """
        centre = self.weight[:: max(1, len(self.weight) // 256)].mean(0)
        if self.weight.requires_grad or self.weight.grad is not None or not self.copied:
            for source, centred in zip(
                self.weight.split(self.tile), self.head.split(self.tile), strict=True
            ):
                centred[:, : len(centre)] = source - centre
            self.copied = True  # a frozen head is copied once
        loss, grad = hidden.new_zeros(()), torch.zeros_like(hidden)
        chunks = math.ceil(len(hidden) / self.max_rows)
        for rows, wanted, out in zip(
            *(t.chunk(chunks) for t in (hidden, targets, grad)), strict=True
        ):
            target_logit = (rows * (self.weight[wanted] - centre)).sum(1) * LOG2_E
            loss += self._chunk(rows, wanted, target_logit, out, grad_scale)
        return loss, grad

    def _chunk(
        self,
        hidden: Tensor,
        targets: Tensor,
        target_logit: Tensor,
        grad: Tensor,
        scale: float | None,
    ) -> Tensor:
        count, width = hidden.shape
        inputs = self.head.new_zeros(math.ceil(count / ALIGN) * ALIGN, self.head.shape[1])
        inputs[:count, :width] = hidden * LOG2_E
        inputs[:count, width] = -target_logit
        places = targets * len(inputs) + torch.arange(count, device=targets.device)
        others = self._exponentiate(inputs, places, keep=scale is not None)[:count]
        if others.max() > SAFE_SUM:
            # Some token beats its row's target by e^55: shift by the true maximum instead.
            peaks = [(tile @ inputs.T).amax(0) for tile in self.head.split(self.tile)]
            inputs[:, width] -= torch.stack(peaks).amax(0)
            others = self._exponentiate(inputs, places, keep=scale is not None)[:count]
        shifted = target_logit + inputs[:count, width]
        total = others + shifted.exp2()
        if scale is not None:
            self.buffer[places] = -others.to(self.buffer.dtype)  # total * (p - 1), uncancelled
            self._gradients(hidden, (scale / total)[:, None], len(inputs), grad)
        return (total.log2() - shifted).sum() / LOG2_E

    def _exponentiate(self, inputs: Tensor, places: Tensor, keep: bool) -> Tensor:
        """Each row's sum of exponentials, without its target's. `keep` keeps them all."""
        rows, size = len(inputs), self.tile * len(inputs)
        needed = len(self.head) * rows if keep else size
        key = (threading.get_ident(), self.head.device, self.head.dtype)
        shared = _BUFFERS.get(key)
        if shared is None or len(shared) < needed:
            shared = _BUFFERS[key] = self.head.new_empty(needed)
        self.buffer = shared
        tiles = self.head.split(self.tile)
        per_tile = [places]
        if len(tiles) > 1:
            counts = torch.bincount(places // size, minlength=len(tiles)).tolist()
            per_tile = list((places.sort().values % size).split(counts))
        columns, sums = inputs.T.contiguous(), inputs.new_empty(len(tiles), rows)
        for index, (tile, own) in enumerate(zip(tiles, per_tile, strict=True)):
            start = index * size if keep else 0
            flat = self.buffer[start : start + len(tile) * rows]
            exponentials = torch.mm(tile, columns, out=flat.view(-1, rows)).exp2_()
            flat.index_fill_(0, own, 0)
            torch.sum(exponentials, 0, out=sums[index])
        return sums.float().sum(0)

    def _gradients(self, hidden: Tensor, factor: Tensor, rows: int, grad: Tensor) -> None:
        count, width = hidden.shape
        scaled = self.head.new_zeros(rows, width)
        scaled[:count] = hidden * factor
        exponentials = self.buffer[: len(self.head) * rows].view(-1, rows)
        for start in range(0, len(self.head), self.tile):
            part = slice(start, start + self.tile)
            if self.weight.grad is not None:
                self.weight.grad[part] += exponentials[part] @ scaled
            grad += (exponentials[part].T @ self.head[part, :width])[:count]
        grad *= factor
