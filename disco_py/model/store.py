"""A Transformers model with its tokenizer: its weights as a vector, saving and loading."""

import copy
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel

from disco_py.errors import DiscoError, first_line
from disco_py.files import PathLike, folder_atomic, require_empty
from disco_py.protocol.layout import Layout, TensorInfo, Vector
from disco_py.protocol.recycling import empty_vector
from disco_py.task.resolve import resolve_tokenizer
from disco_py.task.tokenizer import Tokenizer

if TYPE_CHECKING:
    from peft import PeftModel

transformers.logging.disable_progress_bar()


@dataclass(frozen=True, eq=False)
class Model:
    """A causal language model and the tokenizer that belongs to it."""

    module: PreTrainedModel
    tokenizer: Tokenizer
    adapted: "PeftModel | None" = None
    """peft's view of `module`, if LoRA adapters have been put into it."""
    origin: Vector | None = None
    """Pretrained weights that are all being trained. `weights` then counts from them."""

    @property
    def context_length(self) -> int:
        config = self.module.config
        if not hasattr(config, "max_position_embeddings"):
            raise DiscoError(f'Models of type "{config.model_type}" are not supported.')
        return int(config.max_position_embeddings)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.module.named_parameters() if p.requires_grad}

    def layout(self) -> Layout:
        """Of a newly built model, with how each tensor is to start."""
        module, tensors = self.module, []
        tables = {module.get_input_embeddings().weight, module.get_output_embeddings().weight}
        for name, parameter in self.trainable().items():
            sample = parameter.detach().flatten()[:65536].double() * (self.origin is None)
            constant = bool((sample == sample[0]).all())
            tensors.append(
                TensorInfo(
                    name=name,
                    shape=list(parameter.shape),
                    table=parameter in tables,
                    mean=float(sample[0]) + 0.0 if constant else 0.0,
                    spread=0.0 if constant else float(f"{sample.std():.2g}"),
                )
            )
        return Layout(tensors=tensors)

    def weights(self) -> Vector:
        """What is trained, as the one vector that the protocol and checkpoints hold."""
        parameters = self.trainable().values()
        sizes = [p.numel() for p in parameters]
        vector = empty_vector(sum(sizes))
        for parameter, part in zip(parameters, torch.from_numpy(vector).split(sizes), strict=True):
            part.copy_(parameter.detach().flatten())
        if self.origin is not None:
            vector -= self.origin
        return vector

    @torch.no_grad()
    def set_weights(self, weights: Vector) -> None:
        weights = weights if self.origin is None else weights + self.origin
        vector, parameters = torch.from_numpy(np.require(weights, None, "W")), self.trainable()
        parts = vector.split([p.numel() for p in parameters.values()])
        for parameter, part in zip(parameters.values(), parts, strict=True):
            parameter.copy_(part.view_as(parameter))

    def merged(self) -> "Model":
        """A plain Transformers model: this one, or a copy with its adapters folded in."""
        if self.adapted is None:
            return self
        return Model(copy.deepcopy(self.adapted).merge_and_unload(), self.tokenizer)

    def save(self, folder: PathLike) -> None:
        """Write a plain Transformers folder, which must be new or empty."""
        require_empty(Path(folder), "the model")
        with folder_atomic(Path(folder)) as draft:
            self.merged().module.save_pretrained(draft)
            self.tokenizer.save(draft)

    def save_adapter(self, folder: PathLike) -> None:
        """Write the adapters alone, for `peft.PeftModel.from_pretrained`."""
        assert self.adapted
        require_empty(Path(folder), "the adapter")
        with folder_atomic(Path(folder)) as draft:
            # Left to decide for itself, peft would look the base model up on the Hub.
            self.adapted.save_pretrained(str(draft), save_embedding_layers=False)
            (draft / "README.md").unlink(missing_ok=True)  # an empty template


def load_model(model: Model | PathLike) -> Model:
    """Load a Transformers folder or Hub name in float32: safetensors only, and no remote code."""
    if isinstance(model, Model):
        return model
    reference = str(model)
    path = Path(reference).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        inside = [*path.glob("model/config.json"), *path.glob("*/model/config.json")]
        if len(inside) == 1:  # a run folder
            return load_model(inside[0].parent)
        hint = f" Choose from: {', '.join(str(f.parent) for f in inside)}." if inside else ""
        raise DiscoError(f"{reference} is not a model folder: it has no config.json.{hint}")
    name, _, revision = (str(path), "", "") if path.is_dir() else reference.partition("@")
    try:
        module = load_module(
            transformers.AutoModelForCausalLM,
            name,
            revision=revision or "main",
            use_safetensors=True,
            trust_remote_code=False,
        )
    except DiscoError as error:
        if not path.is_dir() and isinstance(error.__context__, OSError | ValueError):
            cause = "there is no such folder, and the Hugging Face Hub did not supply it"
            raise DiscoError(f'model "{reference}": {cause}. {error}') from None
        raise DiscoError(f'model "{reference}" cannot be loaded: {error}') from None
    return Model(module, resolve_tokenizer(reference))


def load_module(kind: Any, source: str | None, **settings: Any) -> PreTrainedModel:
    """`kind.from_pretrained` in float32, with no weight left at random."""
    try:
        module, report = kind.from_pretrained(
            source,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            # Left to the config, these can name a kernel to download and run.
            attn_implementation=None,
            experts_implementation=None,
            **settings,
        )
    except (OSError, SafetensorError) as error:
        raise DiscoError(first_line(error)) from None
    except Exception as error:  # a bad value in the config can raise any kind
        raise DiscoError(f"check its config.json. {first_line(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise DiscoError(f"it lacks {len(missing)} weights, such as {missing[0]}.")
    if unfit := sorted(report["mismatched_keys"]):
        raise DiscoError(f"{unfit[0][0]} is not of the shape that its config.json gives.")
    assert isinstance(module, PreTrainedModel)
    module.eval()
    return module


def cache_parameter(module: PreTrainedModel) -> str:
    """What `forward` calls its KV cache, which differs among Transformers 5 releases."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"
