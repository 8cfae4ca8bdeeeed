"""Seeded schedules of everything that can happen to a federation short of lying."""

import logging
import random
from collections import Counter

import pytest

from disco_py.protocol import messages as m

from .world import STEPS, Puller, World, tiny_task

SCHEDULES = 2000
BATCHES = 4


def build(chance):
    """The first `healthy` sites are enough for the run. The others may hang for good."""
    size = chance.choice([2, 2, 3, 3, 3, 4, 5])
    healthy = chance.randint(max(2, size - 2), size)
    task = tiny_task(
        masked=chance.random() < 0.85,
        updates=chance.choice(["compact", "compact", "lossless"]),
        min_participants=chance.randint(1, healthy),
        outer_optimizer=chance.choice(["average", "nesterov"]),
    )
    world = World(task)
    for index in range(size):
        floor = chance.choice([1, 1, chance.randint(1, healthy if index < healthy else size + 1)])
        world.add(Counted(index), floor)
    return world, world.sites[:healthy]


class Counted(Puller):
    """Site i trains on 3^i tokens, so a round's total says who was counted, and how often."""

    def __init__(self, index):
        super().__init__(1 + index / 100)
        self.weight = 3**index

    def train(self, weights, round, go_on):
        weights, score = super().train(weights, round, go_on)
        return weights, type(score)(2.0 * self.weight, self.weight)


def disturb(world, chance):
    site = chance.choice(world.sites)
    event = chance.choice(
        ["drop", "drop", "reconnect", "replay", "replay", "silence", "delay", "delay", "restart"]
    )
    if event == "drop":
        site.drop()
    elif event == "reconnect":
        site.connect()
    elif event == "replay" and site.online and site.sent:
        site.wire.up.append(chance.choice([site.sent[-1], chance.choice(site.sent)]))
    elif event == "silence":
        site.silent = not site.silent
    elif event == "delay":
        world.wait(chance.choice([1, 59, 61, 130, 3700]))
    elif event == "restart":
        world.crash_at = chance.choice([None, "staged", "scored", "committed"])
        if world.crash_at is None:
            world.restart()


def play(seed):
    chance = random.Random(seed)
    world, healthy = build(chance)
    trouble = chance.choice([0.02, 0.05, 0.12])
    for _ in range(chance.randint(10, 70) * len(world.sites)):
        site = chance.choice(world.sites)
        if chance.random() < trouble:
            disturb(world, chance)
        elif not (site.move() or site.online or site.done) and chance.random() < 0.4:
            site.connect()
    for site in healthy:
        site.silent = False
    for _ in range(30):
        for site in healthy:
            if not (site.online or site.done):
                site.connect()
        world.settle()
        if all(site.done for site in healthy):
            return world
        if all(site.online or site.done for site in healthy):
            world.wait(2000)
    raise AssertionError(f"it hangs in {world.coordinator.status()}")


def check(world):
    federation, sites = world.task.federation, world.sites
    assert [line.round for line in world.metrics] == list(range(1, federation.rounds + 1))
    for line in world.metrics:
        times = [line.tokens // 3**index % 3 for index in range(len(sites))]
        floors = [site.floor for site, counted in zip(sites, times, strict=True) if counted]
        assert set(times) <= {0, 1}, "an identity was counted twice"
        assert sum(times) >= max(federation.min_participants, *floors)
        assert sum(times) >= line.participants >= federation.min_participants
    for site in sites:
        for unmask in site.got(m.Unmask):
            arrived = len(world.summands[unmask.attempt, unmask.sum])
            assert arrived >= unmask.parties >= max(site.floor, federation.min_participants)
        assert not site.done or site.party.model.id == world.saved.notes["model"]


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_schedule_finishes_with_sound_sums_and_identical_copies(batch, caplog):
    caplog.set_level(logging.ERROR, "disco_py")
    seen = Counter()
    for seed in range(batch, SCHEDULES, BATCHES):
        try:
            check(world := play(seed))
        except Exception as error:
            error.add_note(f"in schedule {seed}")
            raise
        seen.update({type(message) for site in world.sites for message in site.heard})
    assert min(seen[m.Notice], seen[m.WrapUp]) >= 20, "the schedules are too gentle"


def test_a_ring_of_sparse_neighbours_outlives_a_dropout_every_few_hundred_messages():
    world, chance = World(tiny_task(min_participants=20)), random.Random(0)
    world.join(40)
    while not world.coordinator.done:
        world.settle(until=lambda: chance.random() < 0.003)
        chance.choice(world.sites).drop()
    assert all(20 <= line.participants < 40 for line in world.metrics[1:])
    assert world.metrics[0].tokens >= 20 * STEPS * 8
    assert not any(site.got(m.Notice) for site in world.sites)
