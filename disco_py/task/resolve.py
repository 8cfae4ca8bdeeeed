"""From a tokenizer reference to its files."""

import json
from typing import Any

from disco_py.errors import DiscoError
from disco_py.task.bpe import demo_tokenizer
from disco_py.task.hub import locate
from disco_py.task.tokenizer import CONFIG_FILE, SPECIAL_TOKENS, VOCABULARY_FILE, Tokenizer

DEMO = "builtin:demo"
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
    try:
        folder = locate(reference, SOURCES, others=(DEMO,))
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
