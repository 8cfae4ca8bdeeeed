"""The model that a task describes: a preset, or a pretrained one with or without adapters."""

import math
import re
import warnings

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    PretrainedConfig,
    PreTrainedModel,
)

from disco_py.errors import DiscoError, first_line
from disco_py.files import read_json
from disco_py.model.store import Model, load_module
from disco_py.protocol.layout import Layout, TensorInfo
from disco_py.task.base import CONFIG, Base, check_family
from disco_py.task.schema import PRESETS, LoraSpec, ModelSpec
from disco_py.task.tokenizer import Tokenizer

CLASSES: dict[str, tuple[type[PretrainedConfig], type[PreTrainedModel]]] = {
    "gpt2": (GPT2Config, GPT2LMHeadModel),
    "llama": (LlamaConfig, LlamaForCausalLM),
}
# A config comes from the aggregator. Only what describes the network is read from it: other
# fields can name kernels to download and files to open.
ARCHITECTURE = frozenset(
    """vocab_size tie_word_embeddings initializer_range n_positions n_embd n_layer n_head n_inner
    activation_function layer_norm_epsilon scale_attn_weights scale_attn_by_inverse_layer_idx
    hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    head_dim hidden_act max_position_embeddings rms_norm_eps attention_bias mlp_bias
    rope_parameters rope_scaling rope_theta""".split()  # noqa: SIM905
)


def configure(spec: ModelSpec, tokenizer: Tokenizer, base: Base) -> PretrainedConfig:
    if spec.preset is None:
        stored = read_json(base[CONFIG])
        check_family(family := stored.get("model_type", ""))
        settings = {name: stored[name] for name in ARCHITECTURE & stored.keys()}
    else:
        family, layers, heads, width = PRESETS[spec.preset]
        settings = {
            "vocab_size": tokenizer.vocab_size,
            "max_position_embeddings": spec.context_length,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "hidden_size": width,
            "tie_word_embeddings": True,
        }
        if family == "llama":  # its three matrices then hold as many weights as GPT-2's two
            settings["intermediate_size"] = 16 * round(width / 6)
    if family == "gpt2":
        settings |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), spec.dropout)
        if settings.get("activation_function", "gelu_new") == "gelu_new":
            settings["activation_function"] = "gelu_pytorch_tanh"  # the same, as one kernel
    else:
        settings["attention_dropout"] = spec.dropout
    settings["bos_token_id"] = tokenizer.start_id
    settings["eos_token_id"] = tokenizer.eos_id
    try:
        config = CLASSES[family][0](**settings)
    except Exception as error:  # Transformers raises several kinds for a bad value
        raise DiscoError(f"The model's {CONFIG} is not valid: {first_line(error)}") from None
    if config.num_hidden_layers < 1:
        raise DiscoError(f"The model's {CONFIG} is not valid: it has no layers.")
    return config


def build_model(
    spec: ModelSpec, tokenizer: Tokenizer, seed: int = 0, base: Base | None = None
) -> Model:
    """A preset's random weights depend on `seed` alone. A pretrained model needs its `base`."""
    config = configure(spec, tokenizer, base or {})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if spec.preset is not None:
            return Model(CLASSES[config.model_type][1](config).eval(), tokenizer)
        module = _load(config, base or {})
        if spec.lora is None:
            model = Model(module, tokenizer)
            return Model(module, tokenizer, origin=model.weights())
        return _with_adapters(module, tokenizer, spec.lora, spec.pretrained)


def _load(config: PretrainedConfig, base: Base) -> PreTrainedModel:
    try:
        weights: dict[str, torch.Tensor] = {}
        for name in sorted(base.keys() - {CONFIG}):
            weights |= load_file(base[name])
        return load_module(CLASSES[config.model_type][1], None, config=config, state_dict=weights)
    except SafetensorError as error:
        raise DiscoError(
            f"The pretrained model's {name} is damaged ({first_line(error)}). Download it again."
        ) from None
    except DiscoError as error:
        raise DiscoError(f"The pretrained model cannot be loaded: {error}") from None


def _with_adapters(
    module: PreTrainedModel, tokenizer: Tokenizer, spec: LoraSpec, name: str | None
) -> Model:
    """LoRA with one frozen A for everyone: the mean of the B's is then the mean of the products."""
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.rank,
        lora_alpha=spec.rank,
        target_modules="all-linear",
        fan_in_fan_out=module.config.model_type == "gpt2",
    )
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(module, config)
    assert isinstance(adapted, peft.PeftModel)
    # peft keeps a Hub name's revision in a field of its own.
    pinned = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)@(.+)", name or "")
    saved = adapted.peft_config["default"]
    saved.base_model_name_or_path, saved.revision = pinned.groups() if pinned else (name, None)
    frozen = {name: a for name, a in module.named_parameters() if ".lora_A." in name}
    # Drawn as a run's start is, and not by torch, whose generator may change between releases.
    layout = Layout(
        tensors=[
            TensorInfo(name=name, shape=list(a.shape), spread=1 / math.sqrt(a.shape[1]))
            for name, a in frozen.items()
        ]
    )
    for a, (_, values) in zip(frozen.values(), layout.split(layout.start(0)), strict=True):
        a.requires_grad_(False).copy_(torch.from_numpy(values).view_as(a))
    for layer in module.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False  # autocast would only cast it back
    return Model(module.eval(), tokenizer, adapted=adapted)
