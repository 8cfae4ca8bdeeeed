"""The pretrained model that a task starts from: its config, its safetensors, and nothing else."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from disco_py.errors import DiscoError
from disco_py.files import read_json
from disco_py.task.hub import locate
from disco_py.task.schema import Task
from disco_py.task.section import Section
from disco_py.task.tokenizer import VOCABULARY_FILE, Tokenizer

log = logging.getLogger(__name__)

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
NAME = r"config\.json|model(-[0-9]{1,6}-of-[0-9]{1,6})?\.safetensors"
FAMILIES = ("gpt2", "llama")

Base = Mapping[str, Path]
"""Where each of its files is, by name. Empty for a task that starts from a preset."""


class Pin(Section):
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    size: int = Field(ge=1, lt=2**53)


Pins = dict[Annotated[str, Field(pattern=f"^({NAME})$")], Pin]


def pin(path: Path) -> Pin:
    with path.open("rb") as file:
        return Pin(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


def resolve_base(task: Task, tokenizer: Tokenizer, weights: bool = True) -> Base:
    """Check that the task's pretrained model can be trained, and only then fetch its weights."""
    if (reference := task.model.pretrained) is None:
        return {}
    try:
        folder = locate(reference, [CONFIG, VOCABULARY_FILE])
        check_config(task, tokenizer, read_json(folder / CONFIG))
        _check_vocabulary(task, tokenizer, folder / VOCABULARY_FILE)
        if not weights:
            return {}
        log.info("Fetching the weights of %s.", reference)
        folder = locate(reference, [CONFIG, WEIGHTS, INDEX, "model-*-of-*.safetensors"])
        base = {name: folder / name for name in (CONFIG, *_weight_files(folder))}
    except DiscoError as error:
        raise DiscoError(f'model.pretrained "{reference}": {error}') from None
    return base


def _weight_files(folder: Path) -> list[str]:
    """Those that Transformers would load. Files of an earlier save may lie beside them."""
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    if not (folder / INDEX).is_file():
        raise DiscoError(f"it has no {WEIGHTS}, and no {INDEX}. Other formats can hide code.")
    shards = read_json(folder / INDEX).get("weight_map")
    names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
    for name in names:
        if not (re.fullmatch(NAME, name) and (folder / name).is_file()):
            raise DiscoError(f"its {INDEX} names {json.dumps(name)}, which is not a shard in it.")
    return names


def check_family(model_type: object) -> None:
    if model_type not in FAMILIES:
        # Others may scale or cap their logits after the head, which the fused loss would miss.
        raise DiscoError(
            f"models of type {json.dumps(model_type)} are not supported. "
            "Use one of the GPT-2 or the Llama family."
        )


def check_config(task: Task, tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
    check_family(config.get("model_type"))
    if config.get("quantization_config"):
        raise DiscoError("it is quantized. Use the model that it was made from.")
    positions = config.get("n_positions", config.get("max_position_embeddings"))
    if isinstance(positions, int) and positions < task.model.context_length:
        raise DiscoError(f"it sees {positions} tokens, fewer than model.context_length.")
    if isinstance(size := config.get("vocab_size"), int) and size < tokenizer.vocab_size:
        raise DiscoError(f"it has {size} tokens, and the task's tokenizer {tokenizer.vocab_size}.")


def _check_vocabulary(task: Task, tokenizer: Tokenizer, own: Path) -> None:
    if task.tokenizer == task.model.pretrained or not own.is_file():
        return
    model = read_json(own).get("model")
    theirs = model.get("vocab") if isinstance(model, dict) else None
    if theirs != json.loads(tokenizer.files[VOCABULARY_FILE])["model"].get("vocab"):
        raise DiscoError(
            f'it was trained with other tokens than "{task.tokenizer}" has. '
            "Set the task's tokenizer to the model's own name."
        )
