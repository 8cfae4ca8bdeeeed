"""Texts to ids in bulk, tokenizing each distinct word only once where that is exact.

GPT-2's pre-tokenizer never joins a space to the word before it, so the ids of a text are those of
its words end to end. Most words have been seen before, and looking one up is several times faster
than the tokenizer. Every other tokenizer is simply called.
"""

import json
import re
from array import array
from itertools import chain, pairwise
from typing import Any

import numpy as np
import tokenizers

from disco_py.data.packing import Ids, Ints

MAX_KNOWN_CHARACTERS = 2**20
GROUP = 100
FENCE = re.compile(r"<[^<>]+>")
"""An added token that cannot overlap itself. No token crosses one."""
CUT, END = "\0", "\1"
SPACES = [chr(code) for code in range(0x3001) if chr(code).isspace() or code == 0x180E]


def pre_tokenizer_steps(backend: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    top = json.loads(backend.pre_tokenizer.__getstate__()) if backend.pre_tokenizer else {}
    return list(top.get("pretokenizers", [top]))


def _splits_at_spaces(backend: tokenizers.Tokenizer) -> bool:
    *others, last = pre_tokenizer_steps(backend) or [{}]
    return (
        backend.normalizer is None
        and (last.get("type"), last.get("use_regex")) == ("ByteLevel", True)
        and not last["add_prefix_space"]
        and all(step["type"] == "Digits" for step in others)
        and not any(
            token.lstrip or token.rstrip or token.single_word or " " in token.content
            for token in backend.get_added_tokens_decoder().values()
        )
    )


class BulkTokenizer:
    """Thread-safe: a table of words is only ever added to, or replaced."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._by_word = backend, _splits_at_spaces(backend)
        added = backend.get_added_tokens_decoder().items()
        self._fence = next(((i, t.content) for i, t in added if FENCE.fullmatch(t.content)), None)
        self._forget()

    def __call__(self, texts: list[str]) -> tuple[Ids, Ints]:
        """The ids of `texts` end to end, with no special tokens added, and how many each has."""
        joined = END.join([*texts, ""])
        if not self._by_word or CUT in joined or joined.count(END) != len(texts):
            rows = self._tokenize(texts)
            lengths = np.fromiter(map(len, rows), np.int64)
            return np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths
        joined = joined.replace(" ", CUT + " ")
        for space in SPACES:  # a run of white space stays whole, with the word that follows it
            if space in joined:
                joined = joined.replace(space + CUT, space)
        words = joined.replace(END, CUT + END + CUT).split(CUT)
        known = self._known
        new = list(set(words).difference(known))
        known.update(zip(new, self._spell(new), strict=True))
        self._characters += sum(map(len, new))
        if self._characters > MAX_KNOWN_CHARACTERS:
            self._forget()
        ids = np.frombuffer(b"".join(map(known.__getitem__, words)), np.int32)
        return ids[ids >= 0], np.diff(np.flatnonzero(ids < 0), prepend=-1) - 1

    def _spell(self, words: list[str]) -> list[bytes]:
        """The tokenizer spends more on a text than on a word, so words go in fenced-off groups."""
        if self._fence and self._fence[1] not in "".join(words):
            fence_id, fence = self._fence
            groups = [fence.join([*words[i : i + GROUP], ""]) for i in range(0, len(words), GROUP)]
            ids = np.fromiter(chain.from_iterable(self._tokenize(groups)), np.int32)
            ends = (np.flatnonzero(ids == fence_id) * ids.itemsize).tolist()
            if len(ends) == len(words):
                raw = ids.tobytes()
                return [raw[a + ids.itemsize : b] for a, b in pairwise([-ids.itemsize, *ends])]
        return [array("i", row).tobytes() for row in self._tokenize(words)]

    def _forget(self) -> None:
        self._known, self._characters = {END: array("i", [-1]).tobytes()}, 0

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
