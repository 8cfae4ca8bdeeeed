"""The loss of a Transformers model on a batch: its own body, then the tiled head."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from disco_py.data import IGNORED, Batch
from disco_py.model.device import Hardware
from disco_py.protocol.scores import Score
from disco_py.task.base import check_family
from disco_py.training.loss import TiledCrossEntropy


def trained_tokens(batch: Batch) -> int:
    return int(np.count_nonzero(batch.labels[:, 1:] != IGNORED))


class Objective:
    """Moves `module` to the hardware, and scores or back-propagates batches there."""

    def __init__(self, module: PreTrainedModel, hardware: Hardware) -> None:
        check_family(module.config.model_type)
        self.module, self.hardware = module.to(hardware.device), hardware
        self.head = TiledCrossEntropy(module.get_output_embeddings().weight, hardware.dtype)

    def backward(self, batch: Batch, scale: float) -> Tensor:
        """Add the gradient of `scale` times the summed loss to the weights' `grad`."""
        hidden, targets = self._predictions(batch)
        loss, grad = self.head(hidden, targets, scale)
        hidden.backward(grad)
        return loss

    @torch.no_grad()
    def score(self, batches: Iterable[Batch]) -> Score:
        self.module.eval()
        score = Score()
        for batch in filter(trained_tokens, batches):
            hidden, targets = self._predictions(batch)
            score += Score(self.head(hidden, targets)[0].item(), len(targets))
        return score

    def _predictions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The hidden state before each trained token, and that token."""
        rows, columns = np.nonzero(batch.labels[:, 1:] != IGNORED)
        width = batch.labels.shape[1]
        ids, positions, places, targets = (
            torch.tensor(array, device=self.hardware.device)
            for array in (
                batch.input_ids,
                batch.position_ids,
                rows * width + columns,
                batch.labels[rows, columns + 1],
            )
        )
        with self.hardware.autocast():
            # Positions keep packed examples apart only with no cache and no attention mask.
            output = self.module.base_model(input_ids=ids, position_ids=positions, use_cache=False)
        return output.last_hidden_state.flatten(0, 1).index_select(0, places).float(), targets
