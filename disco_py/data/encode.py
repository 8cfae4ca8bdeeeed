"""Drafts to tokens and labels, cut into sequences that fit the context.

Rows are handled a batch at a time, end to end in one array: a NumPy call for each short row would
cost more than tokenizing it.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from disco_py.data.counts import Counts
from disco_py.data.masks import Masked, Masker
from disco_py.data.packing import IGNORED, Flags, Ints, Tokens
from disco_py.data.passages import Passage
from disco_py.data.pretokenized import Tokenized
from disco_py.task.tokenizer import Tokenizer

BATCH_CHARACTERS = 2**18
BATCH_DRAFTS = 2048
BATCHES_AHEAD = 3
NOTHING_TRAINED = "with no trained token"

Draft: TypeAlias = Passage | Masked | Tokenized


class Examples(NamedTuple):
    """Consecutive sequences. Those of one row of the source follow each other."""

    tokens: Tokens
    starts: Ints
    lengths: Ints
    opens: Flags
    """Whether each sequence is the first of its row."""
    trained: Flags
    """Whether each sequence has a token to predict."""

    @classmethod
    def counted(cls, tokens: Tokens, lengths: ArrayLike, opens: ArrayLike, counts: Counts) -> Self:
        lengths, opens = np.asarray(lengths, np.int64), np.asarray(opens, bool)
        starts = np.cumsum(lengths) - lengths
        predicted = tokens[:, 1] != IGNORED
        predicted[starts] = False
        counts.kept += int(opens.sum())
        counts.tokens += len(tokens)
        counts.trained += int(predicted.sum())
        return cls(tokens, starts, lengths, opens, np.logical_or.reduceat(predicted, starts))

    def sequences(self) -> list[Tokens]:
        bounds = zip(self.starts[self.trained], self.lengths[self.trained], strict=True)
        return [self.tokens[start : start + length] for start, length in bounds]


@dataclass
class _Document:
    """The document being read: the tokens that do not fill a window yet."""

    ids: list[int] = field(default_factory=list)
    opens: bool = True


class Encoder:
    def __init__(self, tokenizer: Tokenizer, context_length: int) -> None:
        self._backend, self._eos, self._context = (
            tokenizer.backend,
            tokenizer.eos_id,
            context_length,
        )
        self._masker = Masker(tokenizer)
        probe = self._backend.encode("a")
        self._bos: list[int] = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []

    def encode(self, drafts: Iterable[Draft], counts: Counts) -> Iterator[Examples]:
        document = _Document()
        for batch, encodings in self._tokenized(drafts):
            if isinstance(batch[0], Passage):
                yield self._windows(batch, encodings, document, counts)
            elif isinstance(batch[0], Masked):
                yield self._masked(batch, encodings, counts)
            else:
                yield _as_given(batch, counts)

    def _tokenized(self, drafts: Iterable[Draft]) -> Iterator[tuple[list[Any], list[Any]]]:
        """The next batch is read, and the last one assembled, while the tokenizer works."""
        waiting: deque[tuple[list[Draft], Future[list[Any]]]] = deque()
        # With two threads, one keeps the tokenizer busy while the other waits for the GIL.
        with ThreadPoolExecutor(2) as pool:
            for batch in _batches(drafts):
                texts = [] if isinstance(batch[0], Tokenized) else [draft[0] for draft in batch]
                work = self._backend.encode_batch_fast
                waiting.append((batch, pool.submit(work, texts, add_special_tokens=False)))
                if len(waiting) > BATCHES_AHEAD:
                    batch, future = waiting.popleft()
                    yield batch, future.result()
            for batch, future in waiting:
                yield batch, future.result()

    def _windows(
        self, passages: list[Passage], encodings: list[Any], document: _Document, counts: Counts
    ) -> Examples:
        flat: list[int] = []
        lengths: list[int] = []
        opens: list[bool] = []
        for passage, encoding in zip(passages, encodings, strict=True):
            ids = encoding.ids[passage.skip :]
            if passage.first:
                document.ids, document.opens = [] if ids[:1] == self._bos else self._bos, True
            ids = document.ids + ids
            if passage.last and ids[-1:] != [self._eos]:
                ids.append(self._eos)
            if passage.last and document.opens and len(ids) < 2:
                counts.drop(NOTHING_TRAINED)
                continue
            ready = len(ids)
            if not passage.last:  # a token always waits, to show whether the last one is an EOS
                ready = max(ready - 1, 0) // self._context * self._context
            for start in range(0, ready, self._context):
                lengths.append(min(self._context, ready - start))
                opens.append(document.opens)
                document.opens = False
            flat += ids[:ready]
            document.ids = ids[ready:]
        tokens = np.fromiter(flat, np.int32, len(flat))[:, None].repeat(2, axis=1)
        return Examples.counted(tokens, lengths, opens, counts)

    def _masked(self, drafts: list[Masked], encodings: list[Any], counts: Counts) -> Examples:
        lengths = np.fromiter(map(len, encodings), np.int64)
        ids = np.fromiter(chain.from_iterable(e.ids for e in encodings), np.int32, lengths.sum())
        labels = np.where(self._masker.trained(drafts, ids, lengths), ids, np.int32(IGNORED))
        tokens = np.stack([ids, labels], axis=1)

        framed = np.array([draft.framed for draft in drafts]) & (lengths > 0)
        for token, label, is_last in [
            (self._eos, self._eos, 1),
            *((b, IGNORED, 0) for b in self._bos),
        ]:
            at = (np.cumsum(lengths) - lengths * (not is_last))[framed]
            missing = tokens[at - is_last, 0] != token
            tokens = np.insert(tokens, at[missing], (token, label), axis=0)
            lengths[framed] += missing

        rows = np.repeat(np.arange(len(drafts)), lengths)
        positions = np.arange(len(tokens)) - (np.cumsum(lengths) - lengths)[rows]
        fits, too_long = positions < self._context, lengths > self._context
        kept = np.zeros(len(drafts), bool)
        kept[rows[fits & (positions > 0) & (tokens[:, 1] != IGNORED)]] = True
        counts.truncated += int((kept & too_long).sum())
        counts.drop(f"{NOTHING_TRAINED} within the context", int((~kept & too_long).sum()))
        counts.drop(NOTHING_TRAINED, int((~kept & ~too_long).sum()))
        lengths = lengths[kept].clip(max=self._context)
        tokens = tokens.compress(fits & kept[rows], axis=0)
        return Examples.counted(tokens, lengths, np.ones(len(lengths)), counts)


def _as_given(rows: Sequence[Tokenized], counts: Counts) -> Examples:
    kept = [row for row in rows if (row.tokens[1:, 1] != IGNORED).any()]
    counts.drop(NOTHING_TRAINED, len(rows) - len(kept))
    counts.truncated += sum(row.truncated for row in kept)
    tokens = np.concatenate([rows[0].tokens[:0], *(row.tokens for row in kept)])
    lengths = [length for row in kept for length in row.lengths]
    opens = [number == 0 for row in kept for number in range(len(row.lengths))]
    return Examples.counted(tokens, lengths, opens, counts)


def _batches(drafts: Iterable[Draft]) -> Iterator[list[Draft]]:
    """Runs of drafts of one kind."""
    batch: list[Draft] = []
    kind, room = None, 0
    for draft in drafts:
        if room <= 0 or type(draft) is not kind:
            if batch:
                yield batch
            batch, kind, room = [], type(draft), BATCH_CHARACTERS
        batch.append(draft)
        room -= len(draft[0]) + BATCH_CHARACTERS // BATCH_DRAFTS
    if batch:
        yield batch
