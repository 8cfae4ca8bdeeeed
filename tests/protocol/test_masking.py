import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from disco_py.aggregator.members import AbandonedError, BadSumError
from disco_py.protocol import lanes, shamir
from disco_py.protocol import messages as m
from disco_py.protocol.masking import Masker, degree
from disco_py.protocol.unmasking import Ring, UnmaskingError

POINTS = [(m.Shares, None), *((kind, name) for name in m.SUMS for kind in (m.Summand, m.Reveal))]
UNMASKED = ["privacy.secure_aggregation=false"]


def without_masks(federation, parties, drops, overrides=()):
    """The same round with masking off, where a party's absence shows at the next sum."""
    run, moved = federation(parties, [*UNMASKED, *overrides]), {}
    for party, point in drops.items():
        later = [p for p in POINTS[POINTS.index(point) :] if p[0] is m.Summand]
        moved[party] = later[0] if later else None
    return run, run.round(moved)


@pytest.mark.parametrize("points", list(itertools.combinations_with_replacement(POINTS, 2)))
def test_masks_change_no_bit_of_the_result_wherever_two_parties_drop(federation, points):
    drops, masked = dict(zip((1, 4), points, strict=True)), federation(6)
    outcome = masked.round(drops)
    plain, expected = without_masks(federation, 6, drops)
    assert masked.weights.tobytes() == plain.weights.tobytes()
    assert (outcome.trained, outcome.held_out) == (expected.trained, expected.held_out)


def test_a_large_round_has_few_neighbours_and_survives_dropouts_at_every_point(federation):
    drops, masked = dict(zip(range(0, 70, 10), POINTS, strict=True)), federation(70)
    masked.round(drops)
    peers = next(message for message in masked.wires[1].asked if isinstance(message, m.Peers))
    assert len(peers.neighbours) == degree(70) == 28
    assert masked.weights.tobytes() == without_masks(federation, 70, drops)[0].weights.tobytes()


@pytest.mark.parametrize("name", m.SUMS)
def test_with_half_gone_the_round_is_abandoned_and_no_share_is_asked_for(federation, name):
    run = federation(8)
    before = run.weights.copy()
    with pytest.raises(AbandonedError):
        run.round(dict.fromkeys(range(4), (m.Summand, name)))
    asked = [x for wire in run.wires for x in wire.asked if isinstance(x, m.Unmask)]
    assert name not in {message.sum for message in asked}
    assert np.array_equal(run.weights, before)


def test_a_sum_is_not_unmasked_when_dropouts_cut_the_ring_in_two():
    ring = Ring([Masker(3).keys] * 200)
    gaps = {*range(ring.reach), *range(100, 100 + ring.reach)}
    ring.check(set(range(200)) - set(range(ring.reach)))
    with pytest.raises(UnmaskingError, match="separate groups"):
        ring.check(set(range(200)) - gaps)


def test_a_wrong_share_abandons_the_round_instead_of_ruining_it(federation):
    def lie(message, payload):
        if isinstance(message, m.Reveal):
            message = message.model_copy(update={"shares": [bytes(32)] * len(message.shares)})
        return message, payload

    run = federation(3)
    run.wires[0].tamper = lie
    with pytest.raises(BadSumError, match="wrong share"):
        run.round()


def test_every_byte_that_leaves_is_fresh_and_looks_uniform(federation):
    first, second = federation(3), federation(3)
    first.round(), second.round()
    assert first.weights.tobytes() == second.weights.tobytes()
    for (message, payload), (_, again) in zip(
        first.wires[0].traffic, second.wires[0].traffic, strict=True
    ):
        if isinstance(message, m.Summand):
            differing = np.unpackbits(
                np.frombuffer(payload, np.uint8) ^ np.frombuffer(again, np.uint8)
            )
            assert abs(differing.mean() - 0.5) < 3 / np.sqrt(len(differing))
    sent = {name for message, _ in first.wires[0].traffic for name in type(message).model_fields}
    assert sent == {"attempt", "boxes", "sum", "owners", "shares"}


@pytest.fixture
def seated():
    """Party 0 of five, after the exchange of shares."""

    def seat(floor=3):
        maskers = [Masker(floor) for _ in range(5)]
        boxes = {}
        for index, masker in enumerate(maskers):
            others = [other for other in range(5) if other != index]
            keys = [maskers[other].keys for other in others]
            peers = m.Peers(attempt=1, index=index, parties=5, neighbours=others, keys=keys)
            boxes[index] = masker.share(peers)[0]
        return maskers[0], [boxes[sender] for sender in range(1, 5)]

    return seat


def test_shares_are_revealed_once_so_never_both_kinds(seated):
    masker, boxes = seated()
    masker.hold([1, 2, 3, 4], boxes)
    masker.mask("update", [np.zeros(4, np.int8)], [1, 2, 3, 4], 5)
    assert set(masker.reveal("update", [1, 2, 3, 4], 5)) == {0, 1, 2, 3, 4}
    with pytest.raises(m.ProtocolError, match="twice"):
        masker.reveal("update", [1, 2, 3], 4)
    with pytest.raises(m.ProtocolError, match="twice"):
        masker.mask("update", [np.zeros(4, np.int8)], [1, 2, 3], 4)


def test_a_party_counts_for_itself_and_holds_its_floor(seated):
    masker, _ = seated(floor=4)
    with pytest.raises(m.ProtocolError, match="3 parties is below the floor of 4"):
        masker.mask("sketch", [np.zeros(4, np.int8)], [1, 2], parties=100)
    masker.mask("sketch", [np.zeros(4, np.int8)], [1, 2, 3], 4)
    with pytest.raises(m.ProtocolError, match="below the floor"):
        masker.reveal("sketch", [1, 2], parties=100)
    with pytest.raises(m.ProtocolError, match="under half"):
        seated(floor=2)[0].mask("sketch", [np.zeros(4, np.int8)], [1], 2)


def test_a_box_that_was_altered_or_misdelivered_is_not_held(seated):
    masker, boxes = seated()
    masker.hold([1, 2, 3], [boxes[0], bytes([boxes[1][0] ^ 1]) + boxes[1][1:], boxes[3]])
    assert set(masker.held) == {0, 1}


def test_a_party_sends_nothing_if_the_exchange_of_keys_is_skipped(federation):
    party = federation(3).wires[0].party
    party.handle(m.Use(model=m.START), b"")
    party.handle(m.Train(attempt=1, round=1), b"")
    with pytest.raises(m.ProtocolError, match="without masks"):
        party.handle(m.Collect(attempt=1, sum="sketch", parties=3, neighbours=[]), b"")


@given(st.integers(2, 12), st.data())
def test_any_threshold_of_shares_recovers_a_secret_and_fewer_do_not(threshold, data):
    holders = data.draw(st.lists(st.integers(0, m.MAX_PARTIES), min_size=threshold, unique=True))
    secret = shamir.new_secret()
    shares = list(shamir.split(secret, threshold, holders).items())
    assert shamir.recover(dict(shares[-threshold:])) == secret
    assert shamir.recover(dict(shares[: threshold - 1])) != secret


def test_the_mask_stream_is_rfc_8439_chacha20():
    values = np.zeros(8, np.int8)
    lanes.apply_mask([values], bytes(32), 1)
    assert values.tobytes().hex() == "76b8e0ada0f13d90"  # appendix A.1, test vector 1
