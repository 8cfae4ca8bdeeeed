"""Cutting a long document so that its parts, tokenized apart, give the ids of the whole.

A cut is made only where the tokenizer shows that the text after it leaves the tokens before it
alone. The next passage repeats a little of the previous one, whose tokens are then skipped, so a
tokenizer that treats the start of a text specially (a leading space, say) does so only once.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import tokenizers

PASSAGE = 8192
OVERLAP = 48
SEARCH = 1024
WORD_END = re.compile(r"(?<=[^\W\d_])[\W\d]|(?<=\S) ")


class Passage(NamedTuple):
    text: str
    skip: int
    """Leading tokens that belong to the previous passage."""
    first: bool
    last: bool


def passages(chunks: Iterable[str], backend: tokenizers.Tokenizer) -> Iterator[Passage]:
    text, skip, first = "", 0, True
    for chunk in chunks:
        text += chunk
        start = 0
        while len(text) - start > PASSAGE + 2 * SEARCH:
            window = text[start : start + PASSAGE + 2 * SEARCH]
            resume, cut, repeated = _cut(window, backend)
            yield Passage(window[:cut], skip, first, False)
            start, skip, first = start + resume, repeated, False
        text = text[start:]
    yield Passage(text, skip, first, True)


def _cut(text: str, backend: tokenizers.Tokenizer) -> tuple[int, int, int]:
    """Where the next passage resumes, where this one ends, and the tokens between the two."""
    for resume, cut in _candidates(text, backend):
        before = backend.encode(text[resume:cut], add_special_tokens=False).ids
        across = backend.encode(text[resume : cut + OVERLAP], add_special_tokens=False).ids
        if across[: len(before)] == before:
            break
    return resume, cut, len(before)


def _candidates(text: str, backend: tokenizers.Tokenizer) -> Iterator[tuple[int, int]]:
    ends = [
        match.start() for match in islice(WORD_END.finditer(text, PASSAGE, PASSAGE + SEARCH), 24)
    ]
    # Resuming at a word's end too keeps a run such as 000000 aligned as it is in the whole.
    yield from ((ends[0], cut) for cut in ends if cut - ends[0] >= OVERLAP)
    # No words here, as in DNA or a long number: ask the tokenizer where its tokens end.
    offsets = backend.encode(text, add_special_tokens=False).offsets
    ends = sorted({end for _, end in offsets if PASSAGE // 2 < end <= PASSAGE + SEARCH})
    yield from islice(zip(ends[-17::-1], ends[::-1], strict=False), 64)
    yield PASSAGE, PASSAGE + OVERLAP
