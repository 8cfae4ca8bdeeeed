import json
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from disco_py.data import cache, encode, reopen, stored
from disco_py.errors import DiscoError
from disco_py.model.build import build_model
from disco_py.task.schema import ModelSpec


class Unsized:
    """Rows without a length, as an `IterableDataset` has."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    """So that little data takes the paths that a lot of it takes."""
    monkeypatch.setattr(stored, "BUFFER_SEQUENCES", 200)
    monkeypatch.setattr(stored, "MAX_BLOCKS", 300)
    monkeypatch.setattr(cache, "RESIDENT_BYTES", 4096)
    monkeypatch.setattr(encode, "BATCH_CHARACTERS", 5000)
    monkeypatch.setattr("disco_py.data.stream.BUFFER_ROWS", 200)


@pytest.fixture(params=[list, Unsized])
def rows(request, numbered):
    return request.param(numbered(700))


def run(model, batch):
    arrays = {name: torch.from_numpy(array) for name, array in vars(batch).items()}
    with torch.no_grad():
        return model.module(**arrays, use_cache=False)


def test_changing_one_example_leaves_its_neighbours_logits_unchanged(corpus, tokenizer):
    model = build_model(ModelSpec(preset="gpt-nano", context_length=12), tokenizer)
    rest = [{"input_ids": [20, 21, 22, 23]}, {"input_ids": [9] * 12}]
    logits = []
    for first in ([1, 2, 3, 4, 5], [6, 7, 8, 9, 10]):
        (batch,) = corpus([{"input_ids": first}, *rest], context=12).once(2)
        assert batch.input_ids[1, :9].tolist() == [*first, 20, 21, 22, 23]
        logits.append(run(model, batch).logits[1])
    assert torch.equal(logits[0][5:9], logits[1][5:9])
    assert not torch.allclose(logits[0][:5], logits[1][:5])


def test_packing_and_padding_on_either_side_give_the_same_loss(corpus, tokenizer, numbered):
    model = build_model(ModelSpec(preset="gpt-nano"), tokenizer)
    layouts = [{}, {"packing": False}, {"packing": False, "padding_side": "left"}]
    batches = [next(corpus(numbered(12), **layout).once(12)) for layout in layouts]
    assert batches[2].input_ids[0, 0] == batches[1].input_ids[0, -1] == tokenizer.eos_id
    losses = [run(model, batch).loss.item() for batch in batches]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-5)


def test_a_pass_holds_every_example_once_in_an_order_set_by_the_seed(corpus, rows, sequences):
    data = corpus(rows, packing=False)
    right = [tuple(row["input_ids"]) for row in rows]
    assert sequences(data.once(8)) == right
    seen = sequences(islice(data.batches(7, seed=1), 200))
    assert sorted(seen[:700]) == sorted(seen[700:]) == sorted(right)
    assert right != seen[:700] != seen[700:]
    assert seen == sequences(islice(data.batches(7, seed=1), 200))
    assert seen != sequences(islice(data.batches(7, seed=-1), 200))


def test_a_saved_place_resumes_with_no_row_lost_or_repeated(corpus, rows, sequences):
    batches = corpus(rows, context=32).batches(8, seed=3)
    places, seen = [], []
    for _ in range(45):
        places.append(json.loads(json.dumps(batches.place())))
        seen.append(sequences([next(batches)]))
    assert places[-1]["epoch"] > 0
    again = corpus(rows, context=32)
    for at, place in enumerate(places[:-2]):
        assert [sequences([b]) for b in islice(again.batches(8, 3, place), 3)] == seen[at : at + 3]
    with pytest.raises(DiscoError, match="other data"):
        again.shard(0, 2).batches(8, 3, places[1])
    with pytest.raises(DiscoError, match="damaged"):
        again.batches(8, 3, places[1] | {"row": -1})


def test_shards_and_their_splits_are_disjoint_and_cover_the_data(
    corpus, rows, sequences, tokenizer
):
    data, found = corpus(rows, holdout=0.1), []
    for index in range(3):
        train, held_out = data.shard(index, 3).split(seed=0)
        parts = [reopen(json.loads(json.dumps(p.handle())), tokenizer) for p in (train, held_out)]
        kept, held = (sequences(part.once(8)) for part in parts)
        assert 220 < len(kept + held) < 245
        assert 10 < len(held) < 40
        assert sorted(sequences(held_out.sample(8, 100))) == sorted(held)
        found += kept + held
    assert sorted(found) == sorted(sequences(data.once(8)))


@settings(max_examples=25)
@given(st.lists(st.integers(2, 64), min_size=1, max_size=30), st.integers(1, 30))
def test_shards_are_contiguous_never_empty_and_about_equal(corpus, sequences, lengths, count):
    rows = [{"input_ids": [number] * length} for number, length in enumerate(lengths)]
    data = corpus(rows, packing=False)
    if count > len(rows):
        with pytest.raises(DiscoError, match="too small"):
            data.shard(0, count)
        return
    shards = [sequences(data.shard(index, count).once(8)) for index in range(count)]
    assert [list(ids) for shard in shards for ids in shard] == [row["input_ids"] for row in rows]
    assert all(0 < sum(map(len, shard)) <= sum(lengths) / count + 64 for shard in shards)


@pytest.mark.parametrize(
    ("sizes", "whole"),
    [
        ([3000] * 20, True),
        ([9000] * 3, True),
        ([20_000, 4000], True),
        ([30_000, 30, 700, 900], True),
        ([30_000], False),
        ([9000, 9000], False),
        ([30_000, 30], False),
    ],
)
def test_whole_documents_are_held_out_unless_that_costs_too_much(
    corpus, sequences, tokenizer, sizes, whole
):
    letters = "bcdfghjkqvwxyzBCDFGH"
    rows = [
        {"text": f"{letter}~" * (size // 2)} for letter, size in zip(letters, sizes, strict=False)
    ]
    data = corpus(rows)
    for seed in range(3):
        parts = [sequences(part.once(8)) for part in data.split(seed)]
        kept, held = ({tokenizer.decode(ids[:1]) for ids in part} for part in parts)
        assert kept.isdisjoint(held) == whole
        assert 0.02 < len(parts[1]) / len(parts[0] + parts[1]) < 0.36


def test_nothing_is_held_out_of_too_little_data_yet_batches_are_full(corpus):
    data = corpus([{"text": "A few words."}])
    assert data.split(0) == (data, None)
    assert next(data.batches(8, 0)).input_ids.shape == (8, 128)


def test_a_sample_is_spread_over_the_corpus_without_repeats(corpus, numbered, sequences):
    batches = corpus(numbered(3000)).sample(4, 2, seed=1)
    seen = sequences(batches)
    assert len(batches) == 2
    assert len(set(seen)) == len(seen)
    assert {ids[0] for ids in seen} == {0, 1, 2}


def test_packing_wastes_little_and_counts_what_is_trained(corpus):
    rng = random.Random(0)
    data = corpus([{"input_ids": [5] * rng.randint(2, 90)} for _ in range(2000)])
    batches = list(data.once(8))
    assert data.counts.tokens / sum(batch.labels.size for batch in batches) > 0.96
    assert data.counts.trained == sum((batch.labels != -100).sum() for batch in batches)
    assert all((batch.labels[batch.position_ids == 0] == -100).all() for batch in batches)
    assert {array.dtype for array in vars(batches[0]).values()} == {np.dtype(np.int64)}
