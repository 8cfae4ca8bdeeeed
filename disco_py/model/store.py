"""A Transformers model with its tokenizer: built from a task, saved, and loaded again."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedModel

from disco_py.errors import DiscoError
from disco_py.files import PathLike, folder_atomic, require_empty
from disco_py.task.resolve import resolve_tokenizer
from disco_py.task.schema import PRESETS, ModelSpec
from disco_py.task.tokenizer import Tokenizer

transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class Model:
    """A causal language model and the tokenizer that belongs to it."""

    module: PreTrainedModel
    tokenizer: Tokenizer

    @property
    def context_length(self) -> int:
        return int(self.module.config.max_position_embeddings)

    @property
    def cache_parameter(self) -> str:
        """What `forward` calls its KV cache, which differs among Transformers 5 releases."""
        named = inspect.signature(self.module.base_model.forward).parameters
        return "cache" if "cache" in named else "past_key_values"

    def save(self, folder: PathLike) -> None:
        """Write a plain Transformers folder, which must be new or empty."""
        path = Path(folder)
        require_empty(path, "the model")
        with folder_atomic(path) as draft:
            self.module.save_pretrained(draft)
            self.tokenizer.save(draft)


def build_model(spec: ModelSpec, tokenizer: Tokenizer, seed: int = 0) -> Model:
    """A model with random weights that depend on `seed` alone."""
    preset = PRESETS[spec.preset]
    config = GPT2Config(
        vocab_size=tokenizer.vocab_size,
        n_positions=spec.context_length,
        n_layer=preset.layers,
        n_head=preset.heads,
        n_embd=preset.width,
        activation_function="gelu_pytorch_tanh",  # GPT-2's activation as one kernel
        resid_pdrop=spec.dropout,
        embd_pdrop=spec.dropout,
        attn_pdrop=spec.dropout,
        bos_token_id=tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id,
        eos_token_id=tokenizer.eos_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Model(GPT2LMHeadModel(config).eval(), tokenizer)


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
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            revision=revision or "main",
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if not path.is_dir() and isinstance(error, OSError | ValueError):
            cause = "there is no such folder, and the Hugging Face Hub did not supply it"
            raise DiscoError(f'model "{reference}": {cause}. {_first_line(error)}') from None
        raise DiscoError(f'model "{reference}" cannot be loaded: {_first_line(error)}') from None
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise DiscoError(f'model "{reference}" lacks {len(missing)} weights, such as {missing[0]}.')
    return Model(module.eval(), resolve_tokenizer(reference))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
