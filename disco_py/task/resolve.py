"""From a tokenizer reference to its files.

Only whoever starts a run resolves a reference. Participants are handed the resulting files, so a
task never makes them read a path or call a host.
"""

import json
import os
from pathlib import Path
from typing import Any

from disco_py.errors import DiscoError, suggest
from disco_py.task.bpe import demo_tokenizer
from disco_py.task.tokenizer import CONFIG_FILE, SPECIAL_TOKENS, VOCABULARY_FILE, Tokenizer

DEMO = "builtin:demo"
WELL_KNOWN = (
    DEMO,
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)

SOURCES = [
    VOCABULARY_FILE,
    CONFIG_FILE,
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
]


def resolve_tokenizer(reference: str) -> Tokenizer:
    """Load `builtin:demo`, a folder, or a Hub name with an optional `@revision`."""
    if reference == DEMO:
        return demo_tokenizer()
    folder = Path(os.path.expanduser(reference))  # noqa: PTH111 (never raises)
    try:
        folder = folder if os.path.isdir(folder) else _download(reference)  # noqa: PTH112
        found = [name for name in SOURCES if (folder / name).is_file()]
        return _normalise({name: (folder / name).read_bytes() for name in found})
    except DiscoError as error:
        raise DiscoError(f'tokenizer "{reference}": {error}') from None


def _normalise(files: dict[str, bytes]) -> Tokenizer:
    vocabulary = files.get(VOCABULARY_FILE)
    if vocabulary is None:
        raise DiscoError(f"it has no {VOCABULARY_FILE}. Save it as a fast tokenizer first.")
    try:
        config = json.loads(files.get(CONFIG_FILE) or "{}")
        if not config.get("eos_token"):
            config |= _special_tokens_elsewhere(files)
        special = {name: _content(config[name]) for name in SPECIAL_TOKENS if config.get(name)}
        template = (files.get("chat_template.jinja") or b"").decode() or config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DiscoError(f"its settings cannot be read ({error}).") from None
    return Tokenizer.assemble(vocabulary, special, template)


def _special_tokens_elsewhere(files: dict[str, bytes]) -> dict[str, Any]:
    """Older repositories, GPT-2's among them, name special tokens in other files or only by id."""
    model = json.loads(files.get("config.json") or "{}")
    added = json.loads(files[VOCABULARY_FILE]).get("added_tokens", [])
    by_id = {
        name: token["content"]
        for name in SPECIAL_TOKENS
        for token in added
        if token["id"] == model.get(f"{name}_id")
    }
    named: dict[str, Any] = json.loads(files.get("special_tokens_map.json") or "{}")
    return by_id | named


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _download(reference: str) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, _, revision = reference.partition("@")
    try:
        with disable_progress_bars():
            return Path(
                snapshot_download(repository, revision=revision or None, allow_patterns=SOURCES)
            )
    except errors.RevisionNotFoundError:
        raise DiscoError(f'the repository has no revision "{revision}".') from None
    except errors.GatedRepoError:
        raise DiscoError("it is gated. Accept its terms, then run `hf auth login`.") from None
    except (OSError, errors.HFValidationError):
        cause = "there is no such folder, and the Hugging Face Hub did not supply it."
        raise DiscoError(f"{cause} {_nearest(repository)}") from None


def _nearest(reference: str) -> str:
    if reference in WELL_KNOWN:
        return "Check the network connection."
    beside = Path(reference[:200]).parent.glob(f"*/{VOCABULARY_FILE}")
    return suggest(reference, [*WELL_KNOWN, *(str(file.parent) for file in beside)])
