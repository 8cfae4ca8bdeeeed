"""Real parties and a real round, joined by function calls instead of sockets."""

import numpy as np
import pytest

from disco_py import load_task
from disco_py.aggregator.members import Member
from disco_py.aggregator.model import GlobalModel
from disco_py.aggregator.round import Round
from disco_py.aggregator.sums import Sums
from disco_py.participant.party import Party
from disco_py.protocol import messages as m
from disco_py.protocol.codec import Codec
from disco_py.protocol.layout import Layout, TensorInfo
from disco_py.protocol.scores import Score

LAYOUT = Layout(
    tensors=[
        TensorInfo(name="table", shape=[1500, 4], table=True, spread=0.02),
        TensorInfo(name="matrix", shape=[9, 7], spread=0.02),
        TensorInfo(name="gain", shape=[5], mean=1.0),
    ]
)
TASK = {
    "id": "test",
    "tokenizer": "builtin:demo",
    "model": {"preset": "gpt-nano", "context_length": 16},
    "training": {"batch_size": 2, "steps_per_round": 2},
}


class Descent:
    """Moves a fifth of the way to a target of its own."""

    def __init__(self, seed, tokens=60):
        chance = np.random.default_rng(seed)
        self.target = chance.normal(0, 0.1, LAYOUT.size).astype(np.float32)
        self.target[chance.permutation(LAYOUT.size)[: LAYOUT.size // 2]] *= 0.1
        self.tokens = tokens

    def train(self, weights, round, go_on):
        return weights + 0.2 * (self.target - weights), Score(3.0 * self.tokens, self.tokens)

    def judge(self, weights):
        return Score(20.0, 10), float(np.abs(weights - self.target).mean())


class Wire:
    def __init__(self, party):
        self.party, self.answers, self.traffic, self.asked = party, [], [], []
        self.tamper = lambda message, payload: (message, payload)

    def send(self, message, payload=b""):
        self.asked.append(message)
        if answer := self.party.handle(message, memoryview(bytes(payload))):
            self.answers.append(self.tamper(answer[0], bytes(answer[1])))


class Federation:
    def __init__(self, learners=4, overrides=(), layout=LAYOUT, task=TASK):
        if isinstance(learners, int):
            learners = [Descent(seed, 60 - 7 * (seed % 5)) for seed in range(learners)]
        self.task = load_task(task, overrides=overrides)
        self.codec = Codec.of(self.task, layout)
        self.model = GlobalModel(self.codec, self.task.federation, 0, None)
        self.wires = [Wire(Party(self.task, layout, 0, learner, 1)) for learner in learners]
        self.attempts = 0

    @property
    def weights(self):
        return self.model.checkpoint.weights

    def round(self, drops=None):
        """`drops` says for some parties at which answer, a (type, sum), they fall silent."""
        self.attempts += 1
        members = [Member(str(i), str(i), 1, wire) for i, wire in enumerate(self.wires)]
        keys = {}
        for member in members:
            wire = member.link
            wire.traffic, wire.asked = [], []
            for message, payload in self.model.catch_up(wire.party.ready().models):
                wire.send(message, payload)
            wire.send(m.Train(attempt=self.attempts, round=self.model.round + 1))
            if (own := wire.answers.pop()[0].keys) is not None:
                keys[member] = own
        sums = Sums(self.attempts, members, self.task.federation.min_participants)
        steps = Round(self.task, self.model, sums).run(keys, lambda checkpoint: None)
        try:
            while wait := next(steps):
                for member in sorted(wait.awaited, key=members.index):
                    message, payload = member.link.answers.pop()
                    if (drops or {}).get(members.index(member)) == (wait.kind, wait.sum):
                        member.connected = False
                        continue
                    member.link.traffic.append((message, payload))
                    wait.accept(member, message, payload)
                    wait.answered.append(member)
        except StopIteration as finished:
            self.model.adopt(finished.value.proposal)
            for member in finished.value.holders:
                member.link.send(m.Use(model=self.attempts))
            return finished.value


@pytest.fixture(scope="session")
def federation():
    return Federation


@pytest.fixture(scope="session")
def descent():
    return Descent
