"""Drafts to tokens and labels, cut into sequences that fit the context."""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise, takewhile
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from disco_py.data.counts import Counts
from disco_py.data.packing import IGNORED, Ints, Tokens
from disco_py.data.passages import Passage
from disco_py.data.pretokenized import Tokenized
from disco_py.task.tokenizer import Tokenizer

BATCH_CHARACTERS = 2**18
BATCH_DRAFTS = 2048
MAX_TOKEN_CHARACTERS = 256
"""Text beyond this many characters for each position of the context is cut without being read."""
UNTRAINED = "with no trained token within the context"


class Masked(NamedTuple):
    """One sequence, of which some stretches are trained."""

    text: str
    spans: Sequence[int]
    """Start, end, start, end... in characters. A token that overlaps a span is trained."""
    framed: bool
    """Whether it gets BOS and EOS from us. A chat template writes its own."""


Draft: TypeAlias = Passage | Masked | Tokenized


@dataclass(frozen=True)
class Examples:
    """Consecutive sequences. Those of one row of the source follow each other."""

    tokens: Tokens
    starts: Ints
    lengths: Ints
    opens: NDArray[np.bool]
    """Whether each sequence is the first of its row."""
    trained: NDArray[np.bool]
    """Whether each sequence has a token to predict."""

    def sequences(self) -> list[Tokens]:
        bounds = zip(self.starts[self.trained], self.lengths[self.trained], strict=True)
        return [self.tokens[start : start + length] for start, length in bounds]


class Encoder:
    def __init__(self, tokenizer: Tokenizer, context_length: int) -> None:
        self._tokenizer, self._backend, self._context = tokenizer, tokenizer.backend, context_length
        probe = self._backend.encode("a")
        added = sum(takewhile(bool, probe.special_tokens_mask))
        self._bos: list[int] = probe.ids[:added]

    def encode(self, drafts: Iterable[Draft], counts: Counts) -> Iterator[Examples]:
        """The next batch is read, and the last one assembled, while the tokenizer works."""
        document = _OpenDocument([], True)
        with ThreadPoolExecutor(1) as pool:
            waiting: list[tuple[list[Draft], Future[list[Any]]]] = []
            for batch in chain(self._batches(drafts), [[]]):
                if batch:
                    texts = [self._clipped(d) for d in batch if not isinstance(d, Tokenized)]
                    work = self._backend.encode_batch_fast
                    waiting.append((batch, pool.submit(work, texts, add_special_tokens=False)))
                while len(waiting) > (2 if batch else 0):
                    done, encodings = waiting.pop(0)
                    yield self._assemble(done, encodings.result(), document, counts)

    def _batches(self, drafts: Iterable[Draft]) -> Iterator[list[Draft]]:
        batch: list[Draft] = []
        size = 0
        for draft in drafts:
            batch.append(draft)
            size += len(draft[0])
            if size >= BATCH_CHARACTERS or len(batch) == BATCH_DRAFTS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _clipped(self, draft: Passage | Masked) -> str:
        if type(draft) is Passage:
            return draft.text
        return draft.text[: (self._context + 16) * MAX_TOKEN_CHARACTERS]

    def _assemble(
        self, drafts: list[Draft], encodings: list[Any], document: "_OpenDocument", counts: Counts
    ) -> Examples:
        pending = iter(encodings)
        all_ids: list[list[int]] = [
            [] if type(draft) is Tokenized else next(pending).ids for draft in drafts
        ]
        masked = [(d, ids) for d, ids in zip(drafts, all_ids, strict=True) if type(d) is Masked]
        token_spans = iter(self._token_spans(masked))
        out = _Builder(self._context)
        context, bos, eos = self._context, self._bos, self._tokenizer.eos_id
        for draft, ids in zip(drafts, all_ids, strict=True):
            if isinstance(draft, Masked):
                spans = next(token_spans)
                if draft.framed:
                    if ids[-1:] != [eos]:
                        ids.append(eos)
                    spans[-1] = len(ids)
                    if bos and ids[: len(bos)] != bos:
                        ids, spans = bos + ids, [edge + len(bos) for edge in spans]
                truncated = len(ids) > context
                if truncated:
                    ids, spans = ids[:context], [min(edge, context) for edge in spans]
                kept = out.add_masked(ids, spans)
            elif isinstance(draft, Passage):
                ids = ids[draft.skip :]
                if draft.first:
                    document.ids, document.opens = [] if ids[: len(bos)] == bos else bos, True
                ids = document.ids + ids
                if draft.last and ids[-1:] != [eos]:
                    ids.append(eos)
                # What does not fill a window waits for the document's next passage.
                ready = len(ids) if draft.last else max(len(ids) - 1, 0) // context * context
                kept, truncated = len(ids) > 1 or not document.opens, False
                if ready and kept:
                    out.add_windows(ids[:ready], document.opens)
                    document.opens = False
                document.ids = ids[ready:]
                if not draft.last:
                    continue
            else:
                kept, truncated = out.add_tokenized(draft), draft.truncated
            if kept:
                counts.kept += 1
                counts.truncated += truncated
            else:
                counts.drop(UNTRAINED if truncated else "with no trained token")
        return out.finish(counts)

    def _token_spans(self, masked: list[tuple[Masked, list[int]]]) -> list[list[int]]:
        """Each draft's spans, counted in tokens.

        Offsets cost the tokenizer a third of its time. Where a text's tokens spell exactly its
        bytes, their lengths give the same answer.
        """
        if not masked:
            return []
        bounds = np.cumsum([0, *(len(ids) for _, ids in masked)])
        flat = np.fromiter(chain.from_iterable(ids for _, ids in masked), np.int64, bounds[-1])
        ends = np.append(0, np.cumsum(self._byte_lengths[flat]))
        bases = ends[bounds].tolist()
        edges: list[int] = []
        exact = []
        for (draft, _), (base, end) in zip(masked, pairwise(bases), strict=True):
            text, spans, _ = draft
            size = len(text)
            if not text.isascii():
                size, spans = len(text.encode()), _in_bytes(text, spans)
            exact.append(size == end - base)
            edges += [base + edge for edge in spans]
        sizes = [len(draft.spans) for draft, _ in masked]
        found = _overlapping(ends[:-1], ends[1:], edges) - np.repeat(bounds[:-1], sizes)
        numbers = found.tolist()
        result = [numbers[a:b] for a, b in pairwise([0, *np.cumsum(sizes).tolist()])]
        others = [number for number, fits in enumerate(exact) if not fits]
        texts = [self._clipped(masked[number][0]) for number in others]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False) if texts else []
        for number, encoding in zip(others, encodings, strict=True):
            offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
            spans = masked[number][0].spans
            result[number] = _overlapping(offsets[:, 0], offsets[:, 1], spans).tolist()
        return result

    @cached_property
    def _byte_lengths(self) -> Ints:
        """Bytes in each token; all 0 unless the tokenizer is byte-level and alters no text."""
        lengths = np.zeros(self._tokenizer.vocab_size, np.int64)
        first = self._backend.pre_tokenizer
        steps = json.loads(first.__getstate__()) if first else {}
        spells = isinstance(first, ByteLevel) or any(
            step["type"] == "ByteLevel" for step in steps.get("pretokenizers", ())
        )
        if spells and self._backend.normalizer is None:
            vocabulary = self._backend.get_vocab(with_added_tokens=False)
            lengths[list(vocabulary.values())] = list(map(len, vocabulary))
            for number, token in self._backend.get_added_tokens_decoder().items():
                lengths[number] = len(token.content.encode())
        return lengths


def _in_bytes(text: str, edges: Sequence[int]) -> list[int]:
    total = 0
    return [total := total + len(text[a:b].encode()) for a, b in pairwise([0, *edges])]


def _overlapping(starts: Ints, ends: Ints, edges: Sequence[int]) -> Ints:
    """For spans as start, end, start, end..., the same for the tokens that overlap them."""
    found = np.array(edges, np.int64)
    found[0::2] = np.searchsorted(ends, found[0::2], side="right")
    found[1::2] = np.searchsorted(starts, found[1::2], side="left")
    return found


@dataclass
class _OpenDocument:
    ids: list[int]
    opens: bool


class _Builder:
    """Collects rows in flat lists: a NumPy call for each would cost more than tokenizing it."""

    def __init__(self, context_length: int) -> None:
        self._context = context_length
        self._ids = array("i")
        self._edges: list[int] = []
        self._lengths: list[int] = []
        self._opening: list[int] = []
        self._given: list[tuple[int, Tokens]] = []

    def add_masked(self, ids: list[int], spans: list[int]) -> bool:
        at = len(self._ids)
        if len(spans) == 2:
            if spans[1] <= max(spans[0], 1):
                return False
        elif not any(
            end > max(start, 1) for start, end in zip(spans[::2], spans[1::2], strict=True)
        ):
            return False
        self._opening.append(len(self._lengths))
        self._lengths.append(len(ids))
        self._edges += [at + edge for edge in spans]
        self._ids.fromlist(ids)
        return True

    def add_windows(self, ids: list[int], opens: bool) -> None:
        if opens:
            self._opening.append(len(self._lengths))
        whole, rest = divmod(len(ids), self._context)
        self._lengths += [self._context] * whole + [rest] * (rest > 0)
        self._edges += [len(self._ids), len(self._ids) + len(ids)]
        self._ids.fromlist(ids)

    def add_tokenized(self, row: Tokenized) -> bool:
        if (row.tokens[1:, 1] == IGNORED).all():
            return False
        self._opening.append(len(self._lengths))
        self._lengths += row.lengths
        self._given.append((len(self._ids), row.tokens))
        self._ids.frombytes(row.tokens[:, 0].tobytes())
        return True

    def finish(self, counts: Counts) -> Examples:
        ids, edges = np.array(self._ids, np.int32), np.array(self._edges, np.int64)
        begun, ended = (np.bincount(edges[side::2], minlength=len(ids) + 1) for side in (0, 1))
        labels = np.where(np.cumsum(begun - ended)[:-1] > 0, ids, np.int32(IGNORED))
        for at, given in self._given:
            labels[at : at + len(given)] = given[:, 1]
        lengths = np.array(self._lengths, np.int64)
        starts = np.cumsum(lengths) - lengths
        predicted = labels != IGNORED
        predicted[starts] = False
        opens = np.zeros(len(lengths), bool)
        opens[self._opening] = True
        counts.tokens += len(ids)
        counts.trained += int(predicted.sum())
        trained = np.logical_or.reduceat(predicted, starts)
        return Examples(np.stack([ids, labels], axis=1), starts, lengths, opens, trained)
