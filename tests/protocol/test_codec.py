import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from disco_py.protocol import lanes
from disco_py.protocol import messages as m
from disco_py.protocol.codec import Encoder, statistics
from disco_py.protocol.lanes import Lane
from disco_py.protocol.planning import make_plan

UNMASKED = ["privacy.secure_aggregation=false"]


@given(st.integers(1, 64), st.sampled_from([0, 1, 7, 8, 9, 1000]), st.integers(0, 99))
def test_any_width_packs_to_that_many_bits_and_back(bits, length, seed):
    lane = Lane(length, bits)
    values = np.random.default_rng(seed).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), length)
    packed = lanes.pack([lane], [values.astype(lane.dtype)])
    assert 0 <= 8 * len(packed) - bits * length < 8 * bits
    assert np.array_equal(lanes.unpack([lane], packed)[0], values)


def test_packing_spans_blocks():
    lane = Lane(2 * lanes.BLOCK + 3, 6)
    values = np.random.default_rng(0).integers(-32, 32, lane.length, np.int8)
    assert np.array_equal(lanes.unpack([lane], lanes.pack([lane], [values]))[0], values)


@pytest.mark.parametrize("updates", ["compact", "lossless"])
@pytest.mark.parametrize("parties", [1, 2, 3, 4, 5, 64, 1000, m.MAX_PARTIES])
def test_no_sum_can_overflow(federation, updates, parties):
    """Every party saturates every code, with equal shares of the tokens and with one dominant."""
    codec = federation(1, [f"federation.updates={updates}"]).codec
    calm = Encoder(codec, np.full(codec.layout.size, 1e-3, np.float32), 1).sketch(0, 1)
    for heavy in (1, 10**9):
        plan = make_plan(codec, calm, parties, 0)
        plan = plan.model_copy(update={"tokens": heavy + parties - 1})
        largest = []
        for tokens in (heavy, 1):
            huge = np.random.default_rng(0).uniform(1e12, 2e12, codec.layout.size)
            encoder = Encoder(codec, huge.astype(np.float32), tokens)
            sketch = encoder.sketch(1e30, parties)
            assert parties * int(sketch[0][1:].max()) < 2**63
            assert parties * int(sketch[1].min(initial=0)) >= -(
                2 ** (codec.sketch_lanes(parties)[1].bits - 1)
            )
            largest.append(
                [int(np.abs(lane.astype(np.int64)).max(initial=0)) for lane in encoder.encode(plan)]
            )
        for lane, first, others in zip(codec.update_lanes(parties), *largest, strict=True):
            assert first + (parties - 1) * others < 2 ** (lane.bits - 1)
            assert first > 0 or not lane.length
    assert statistics([float("nan"), -1.0], parties)[1] == 0


@pytest.mark.parametrize("overrides", [[], UNMASKED], ids=["masked", "unmasked"])
def test_lossless_updates_are_averaged_by_trained_tokens(federation, overrides):
    run = federation(4, ["federation.updates=lossless", *overrides])
    learners = [wire.party.learner for wire in run.wires]
    trained = [learner.train(run.weights, 1, None)[0] for learner in learners]
    outcome = run.round()
    expected = np.average(trained, axis=0, weights=[learner.tokens for learner in learners])
    np.testing.assert_allclose(run.weights, expected, atol=2e-7)
    assert outcome.trained.loss == pytest.approx(3) and outcome.held_out.loss == pytest.approx(2)


def test_what_the_codes_leave_out_arrives_in_later_rounds(federation):
    run = federation(4, UNMASKED)
    learners = [wire.party.learner for wire in run.wires]
    goal = np.average([each.target for each in learners], 0, [each.tokens for each in learners])
    for _ in range(80):
        run.round()
    error = np.abs(run.weights - goal)
    assert error[-68:].mean() < 0.1 * np.abs(goal[-68:]).mean()
    assert error[:-68].mean() < 0.7 * np.abs(goal[:-68]).mean()  # each site has rows of its own


@pytest.mark.parametrize("outer", ["average", "nesterov", "adam"])
def test_copies_do_not_drift_over_hundreds_of_rounds(federation, outer):
    run = federation(5, [*UNMASKED, f"federation.outer_optimizer={outer}"])
    everyone = run.wires
    for round in range(300):
        # One misses a round now and then, and one so many that it needs the whole model.
        run.wires = everyone[: 5 if round % 50 == 49 else 4 if round % 3 else 3]
        run.round()
        assert all(w.party.model.weights.tobytes() == run.weights.tobytes() for w in run.wires)
    assert np.isfinite(run.weights).all() and np.abs(run.weights).max() < 1


def test_the_first_model_costs_no_download_and_has_the_layouts_statistics(federation):
    run = federation(1)
    assert run.model.catch_up([]) == [(m.Use(model=m.START), b"")]
    (_, table), _, (_, gain) = run.codec.layout.split(run.weights)
    assert table.std() == pytest.approx(0.02, rel=0.05) and abs(table.mean()) < 1e-3
    assert (gain == 1).all()
    assert not np.array_equal(run.codec.layout.start(1), run.weights)


def test_a_residual_is_kept_only_once_its_round_is_confirmed(federation):
    from disco_py.aggregator.members import AbandonedError

    interrupted, calm = federation(3), federation(3)
    for run in (interrupted, calm):
        run.round()
    with pytest.raises(AbandonedError):
        interrupted.round({0: (m.Summand, "score")})
    for wire in interrupted.wires:
        wire.answers.clear()
    for run in (interrupted, calm):
        run.round()
    assert interrupted.weights.tobytes() == calm.weights.tobytes()


def test_after_a_dropout_the_survivors_are_scaled_up(federation, descent):
    run = federation([descent(0) for _ in range(4)], ["federation.updates=lossless"])
    expected, _ = descent(0).train(run.weights, 1, None)
    assert run.round({2: (m.Summand, "update")}).contributors == 3
    np.testing.assert_allclose(run.weights, expected, atol=2e-7)
