"""A tokenizer as two inert files, which is all that is pinned, served and saved."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import tokenizers

from disco_py.errors import DiscoError

VOCABULARY_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
FILES = (VOCABULARY_FILE, CONFIG_FILE)
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


def digests_of(files: Mapping[str, bytes]) -> dict[str, str]:
    """The SHA-256 of each file."""
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


class Tokenizer:
    """Text to ids and back, through `tokenizers` alone: no file can name code to run."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = {name: files[name] for name in FILES}
        try:
            self.backend = tokenizers.Tokenizer.from_buffer(files[VOCABULARY_FILE])
            config = json.loads(files[CONFIG_FILE])
            self.special_tokens: dict[str, str] = {
                name: config[name] for name in SPECIAL_TOKENS if config.get(name)
            }
            ids = {name: self.backend.token_to_id(t) for name, t in self.special_tokens.items()}
        except Exception as error:  # `tokenizers` raises bare Exceptions
            raise DiscoError(f"its files are not a valid tokenizer ({error}).") from None
        if (eos_id := ids.get("eos_token")) is None:
            raise DiscoError("it has no end-of-text token (eos_token), which a GPT needs.")
        self.eos_id: int = eos_id
        self.bos_id: int | None = ids.get("bos_token")
        self.chat_template: str | None = config.get("chat_template")
        self.vocab_size: int = max(self.backend.get_vocab().values()) + 1
        self.backend.no_truncation()
        self.backend.no_padding()

    @classmethod
    def assemble(
        cls, vocabulary: bytes, special_tokens: Mapping[str, str], chat_template: str | None = None
    ) -> Self:
        """Pair a tokenizer.json with a config that Transformers and JavaScript read as we do."""
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            **special_tokens,
            **({"chat_template": chat_template} if chat_template else {}),
        }
        encoded = json.dumps(config, indent=2, sort_keys=True).encode()
        return cls({VOCABULARY_FILE: vocabulary, CONFIG_FILE: encoded})

    @property
    def start_id(self) -> int:
        """The token that stands before any text."""
        return self.eos_id if self.bos_id is None else self.bos_id

    @property
    def digests(self) -> dict[str, str]:
        return digests_of(self.files)

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, with the special tokens that the tokenizer itself adds."""
        return list(self.backend.encode(text).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
