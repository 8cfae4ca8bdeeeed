"""Which tokens of a text are trained: those that overlap a trained stretch of its characters."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from disco_py.data.packing import Flags, Ids, Ints
from disco_py.data.words import pre_tokenizer_steps
from disco_py.task.tokenizer import Tokenizer


class Masked(NamedTuple):
    """One sequence, of which some stretches are trained."""

    text: str
    spans: Sequence[int]
    """Start, end, start, end... in characters."""
    framed: bool
    """Whether it gets BOS and EOS from us. A chat template writes its own."""


class Masker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        steps = [step.get("type") for step in pre_tokenizer_steps(self._backend)]
        self._spells_bytes = "ByteLevel" in steps and self._backend.normalizer is None
        self._known = np.zeros(tokenizer.vocab_size, np.int64)
        for number, token in self._backend.get_added_tokens_decoder().items():
            self._known[number] = len(token.content.encode())

    def trained(self, drafts: list[Masked], ids: Ids, lengths: Ints) -> Flags:
        """A flag for each of `ids`, which are the drafts' tokens end to end.

        Offsets cost the tokenizer much of its time. Where a text's tokens spell exactly its bytes,
        their lengths give the same answer.
        """
        bounds = np.append(0, np.cumsum(lengths))
        ends = np.append(0, np.cumsum(self._byte_lengths(ids)))
        sizes = np.array([len(draft.text.encode()) for draft in drafts])
        spelled = sizes == np.diff(ends[bounds])
        spans = [d.spans if d.text.isascii() else _in_bytes(d.text, d.spans) for d in drafts]
        rows = np.repeat(np.arange(len(drafts)), list(map(len, spans)))
        edges = np.fromiter(chain.from_iterable(spans), np.int64)
        edges = np.minimum(edges, sizes[rows]) + ends[bounds][rows]  # a text may have been cut
        flags = _overlap(ends[:-1], ends[1:], edges[spelled[rows]])

        others = np.flatnonzero(~spelled).tolist()
        texts = [drafts[row].text for row in others]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False) if texts else []
        for row, encoding in zip(others, encodings, strict=True):
            offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64)
            edges = np.array(drafts[row].spans, np.int64)
            flags[bounds[row] : bounds[row + 1]] = _overlap(offsets[::2], offsets[1::2], edges)
        return flags

    def _byte_lengths(self, ids: Ids) -> Ints:
        if not self._spells_bytes:
            return np.zeros(len(ids), np.int64)
        new = np.unique(ids[self._known[ids] == 0]).tolist()
        self._known[new] = [len(self._backend.id_to_token(number) or "") for number in new]
        return self._known[ids]


def _in_bytes(text: str, edges: Sequence[int]) -> list[int]:
    return list(accumulate(len(text[a:b].encode()) for a, b in pairwise([0, *edges])))


def _overlap(starts: Ints, ends: Ints, edges: Ints) -> Flags:
    """Whether each token overlaps a span. `edges` is start, end, start, end..."""
    first = np.searchsorted(ends, edges[0::2], side="right")
    last = np.searchsorted(starts, edges[1::2], side="left")
    begun, ended = (np.bincount(at, minlength=len(starts) + 1) for at in (first, last))
    return np.cumsum(begun - ended)[:-1] > 0
