"""The tab's protocol code, on seeded vectors that the Python code makes as the tests run."""

import itertools
import random

import msgpack
import numpy as np
import pytest

from disco_py.participant.party import Copy
from disco_py.protocol import lanes, shamir
from disco_py.protocol import messages as m
from disco_py.protocol.codec import Codec, Encoder
from disco_py.protocol.frames import frames, header
from disco_py.protocol.layout import Layout, TensorInfo
from disco_py.protocol.planning import make_plan
from disco_py.protocol.scores import Score, score_summand

from ...federation.world import LAYOUT, Puller, World, assemble, tiny_task
from .twins import TabError, task_with

WITH_TABLES = Layout(
    tensors=[
        TensorInfo(name="table", shape=[1201, 6], table=True, spread=0.02),
        TensorInfo(name="matrix", shape=[7, 11], spread=0.0037),
        TensorInfo(name="gain", shape=[5], mean=1.0),
        TensorInfo(name="head", shape=[1201, 3], table=True, mean=0.1, spread=0.3),
    ]
)


def identical(ours, theirs):
    return [(a.dtype, a.tobytes()) for a in ours] == [(a.dtype, a.tobytes()) for a in theirs]


def test_lanes_of_every_width_pack_unpack_and_mask_alike(twin):
    rng = np.random.default_rng(0)
    ours = [lanes.Lane(int(rng.integers(40)), bits) for bits in (*range(1, 22), 32, 64)]
    theirs = [lane._asdict() for lane in ours]
    summand = lanes.zeros(ours)
    for sign in (1, 1, -1):
        key = rng.bytes(32)
        masked = twin("masked", summand, key, sign)
        lanes.apply_mask(summand, key, sign)
        assert identical(summand, masked)
    packed = lanes.pack(ours, summand)
    assert twin("pack", theirs, summand) == packed
    assert identical(lanes.unpack(ours, packed), twin("unpack", theirs, packed))


@pytest.mark.parametrize("seed", [0, 2**53 - 1])
def test_the_start_has_the_same_bits(twin, seed):
    assert identical([WITH_TABLES.start(seed)], [twin("startWeights", WITH_TABLES, seed)])


@pytest.mark.parametrize("parties", [1, 3, 40, 5000])
@pytest.mark.parametrize("updates", ["compact", "lossless"])
def test_the_codec_gives_pythons_codes_and_decodes_to_the_same_bits(twin, updates, parties):
    small = {"batch_size": 1, "steps_per_round": 2}
    task = task_with(training=small, federation={"updates": updates})
    codec, rng = Codec.of(task, WITH_TABLES), np.random.default_rng(parties)
    assert len(codec.tables) == 2 * (updates == "compact")
    update = (0.01 * rng.standard_t(2, WITH_TABLES.size) + 0.02).astype("f4")
    encoder = Encoder(codec, update.copy(), tokens=57)
    sketch = encoder.sketch(123.5, parties)
    plan = make_plan(codec, [sketch[0] * parties, sketch[1]], parties, seed=0)
    codes = encoder.encode(plan)

    their_sketch, their_codes, residual = twin("encode", task, WITH_TABLES, update, 57, plan)
    np.testing.assert_allclose(their_sketch[0], sketch[0], rtol=1e-5)
    # The votes differ by their decoys, and a table's common row by the order of its sum.
    assert (their_sketch[1] & sketch[1] != 0).sum() >= len(codec.tables) * codec.row_count
    assert 0 < (their_sketch[1] != sketch[1]).mean() < 0.08 if codec.tables else True
    assert identical(codes[:1], their_codes[:1])
    np.testing.assert_allclose(their_codes[1], codes[1], atol=20 * bool(codec.tables), rtol=0)
    np.testing.assert_allclose(residual, encoder.residual, atol=1e-6)

    total = lanes.zeros(shape := codec.update_lanes(parties))
    lanes.apply_mask(total, rng.bytes(32), 1)
    total = lanes.signed(shape, total)
    assert identical([codec.decode(plan, total)], [twin("decode", task, WITH_TABLES, plan, total)])


@pytest.mark.parametrize("total", [0.0, 2.5 * 2**-24, 3.5 * 2**-24, 1234.56, 1e30, float("nan")])
def test_scores_are_rounded_and_capped_alike(twin, total):
    theirs = twin("scoreSummand", {"total": total, "tokens": 2**40}, True, 7)
    assert identical(score_summand(Score(total, 2**40), True, 7), theirs)


def test_python_recovers_a_secret_from_any_threshold_of_a_tabs_shares(twin):
    secret, holders = shamir.new_secret(), [4, 0, 9, 2**17, 1]
    shares = dict(zip(holders, twin("splitSecret", secret, 3, holders), strict=True))
    for count in (2, 3):
        for some in itertools.combinations(holders, count):
            assert (shamir.recover({h: shares[h] for h in some}) == secret) == (count == 3)


def test_a_long_payload_is_framed_alike_both_ways(twin):
    payload, summand = (
        random.Random(0).randbytes(600_000),
        m.Summand(attempt=2**53 - 1, sum="update"),
    )
    fields = {"type": "Summand", **summand.model_dump()}
    theirs = twin("frames", {"message": fields, "payload": payload})
    assert theirs == list(map(bytes, frames(summand, payload)))
    parts = list(frames(m.Weights(model=2**53 - 1, plan=None), payload))
    assert twin("assemble", parts)["payload"] == payload


def test_damaged_frames_are_refused_as_python_refuses_them(twin):
    use = {"v": 1, "type": "Use", "size": 0, "model": 1}
    changes = [{"v": 2}, {"v": None}, {"type": "Hello"}, {"size": 1}, {"model": -1}, {"extra": 1}]
    changes += [{"model": 2**53}, {"model": "1"}, {"model": 1.5}, {"model": [0] * 5000}]
    cases = [[msgpack.packb(use | change)] for change in changes]
    cases += [["text"], [b""], [b"\xc1"], [b"\xc0"], [header(m.Weights(model=1, plan=None), 2**21)]]
    cases += [[header(m.Weights(model=1, plan=None), 4), chunk] for chunk in (b"", b"12345")]
    for parts in cases:
        with pytest.raises(m.ProtocolError):
            assemble(m.DOWN, parts)
        with pytest.raises(TabError) as error:
            twin("assemble", parts)
        assert error.value.kind == "ProtocolError", parts


class TabParty:
    """Stands where a `Party` does, and passes each message to the tab's as frames."""

    def __init__(self, twin, task, target=1.0, floor=1):
        self.twin, self.model = twin, None
        self.index = twin("newParty", task, LAYOUT, target, floor)

    def ready(self):
        return m.Ready(models=self.twin("ready", self.index)["models"])

    def handle(self, message, payload, go_on=None):
        try:
            answer, id, weights = self.twin("handle", self.index, list(frames(message, payload)))
        except TabError as error:
            assert error.kind == "ProtocolError"
            raise m.ProtocolError(str(error)) from None
        self.model = None if id is None else Copy(id, weights)
        return assemble(m.UP, answer) if answer else None


def federation(twin, tabs, sites=4, floor=1, **settings):
    world = World(tiny_task(**settings))
    for number in range(sites):
        site = world.add(Puller(target := 1 + number / 8), floor)
        if number < tabs:
            site.party = TabParty(twin, world.task, target, floor)
        site.connect()
    return world


@pytest.mark.parametrize(
    ("masked", "updates", "sites"),
    [*itertools.product([True, False], ["compact", "lossless"], [4]), (True, "compact", 30)],
)
def test_tabs_in_a_federation_give_the_model_that_python_parties_do(twin, masked, updates, sites):
    settings = {"masked": masked, "updates": updates, "rounds": 3 if sites < 30 else 1}
    finals = []
    for tabs in (0, 2):
        world = federation(twin, tabs, sites, min_participants=sites, **settings)
        world.settle()  # which checks each copy of the model against the aggregator's
        assert all(site.done for site in world.sites)
        finals.append(world.saved.weights.tobytes())
    assert finals[0] == finals[1]


@pytest.mark.parametrize("answers", range(2, 10))
def test_a_tab_that_drops_at_any_point_is_unmasked_with_a_tabs_shares_and_returns(twin, answers):
    world = federation(twin, tabs=3, rounds=3, min_participants=3)
    leaver = world.sites[0]
    world.settle(until=lambda: len(leaver.sent) >= answers and len(world.sites[1].sent) >= 2)
    leaver.drop()
    world.settle(until=lambda: bool(world.metrics))
    leaver.connect()
    world.settle()
    assert leaver.done and world.metrics[-1].participants == 4
    assert not any(site.got(m.Notice) for site in world.sites)


def changed(**fields):
    """Each field's new value is a function of the message."""
    return lambda ask: [ask.model_copy(update={name: new(ask) for name, new in fields.items()})]


def planned(**fields):
    return changed(plan=lambda ask: ask.plan.model_copy(update=fields))


def low_order(ask):
    return [keys.model_copy(update={"channel": bytes(32)}) for keys in ask.keys]


def twice(ask):
    return [ask, ask]


def withheld(ask):
    return []


@pytest.mark.parametrize(
    ("kind", "sum", "tamper"),
    [
        (m.Use, None, changed(model=lambda _: 5)),
        (m.Use, None, withheld),
        (m.Peers, None, twice),
        (m.Peers, None, changed(neighbours=lambda a: [a.neighbours[0]] * len(a.keys))),
        (m.Peers, None, changed(index=lambda a: a.neighbours[0])),
        (m.Peers, None, changed(neighbours=lambda a: a.neighbours[:2], keys=lambda a: a.keys[:2])),
        (m.Peers, None, changed(parties=lambda _: 2)),
        (m.Peers, None, changed(keys=low_order)),
        (
            m.Peers,
            None,
            lambda a: [m.Collect(attempt=a.attempt, sum="sketch", parties=4, neighbours=[])],
        ),
        (m.Collect, "sketch", twice),
        (m.Collect, "sketch", changed(sum=lambda _: "update")),
        (m.Collect, "sketch", changed(parties=lambda _: 2)),
        (m.Collect, "sketch", changed(neighbours=lambda a: a.neighbours[:1])),
        (m.Collect, "sketch", changed(neighbours=lambda a: [*a.neighbours, 77])),
        (m.Collect, "update", changed(plan=lambda _: None)),
        (m.Collect, "update", planned(steps=[])),
        (m.Collect, "update", planned(rows=[b"1"])),
        (m.Collect, "update", planned(tokens=1)),
        (m.Unmask, "sketch", twice),
        (m.Unmask, "sketch", changed(sum=lambda _: "score")),
        (m.Unmask, "update", changed(survivors=lambda a: a.survivors[:1])),
        (m.Unmask, "update", changed(parties=lambda _: 2)),
        (m.Weights, None, withheld),
        (m.Weights, None, changed(plan=lambda _: None)),
    ],
)
def test_a_tab_refuses_what_python_refuses_in_the_same_words(twin, kind, sum, tamper):
    def refusal(tabs):
        world = federation(twin, tabs, floor=3)
        party = world.sites[0].party
        honest = party.handle

        def handle(message, payload, go_on):
            hit = isinstance(message, kind) and getattr(message, "sum", None) == sum
            answers = [honest(m_, payload, go_on) for m_ in (tamper(message) if hit else [message])]
            return answers[-1] if answers else None

        party.handle = handle
        with pytest.raises(m.ProtocolError) as error:
            world.settle()
        return str(error.value)

    assert refusal(tabs=1) == refusal(tabs=0)
