"""A model's trainable weights as the one vector that the protocol and checkpoints hold."""

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from disco_py.protocol.layout import Layout, TensorInfo, Vector


def describe(module: PreTrainedModel) -> Layout:
    """The layout of a newly built model, with how each tensor was initialised."""
    tables = {module.get_input_embeddings().weight, module.get_output_embeddings().weight}
    tensors = []
    for name, parameter in _trainable(module).items():
        sample = parameter.detach().flatten()[:65536].double()
        constant = bool((sample == sample[0]).all())
        tensors.append(
            TensorInfo(
                name=name,
                shape=list(parameter.shape),
                table=parameter in tables,
                mean=float(sample[0]) if constant else 0.0,
                spread=0.0 if constant else float(f"{sample.std():.2g}"),
            )
        )
    return Layout(tensors=tensors)


def get_weights(module: nn.Module) -> Vector:
    parameters = _trainable(module).values()
    return torch.cat([p.detach().flatten() for p in parameters]).cpu().numpy()


@torch.no_grad()
def set_weights(module: nn.Module, weights: Vector) -> None:
    parameters = _trainable(module).values()
    vector = torch.from_numpy(np.require(weights, requirements="W"))
    for parameter, part in zip(
        parameters, vector.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.copy_(part.view_as(parameter))


def _trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in module.named_parameters() if p.requires_grad}
