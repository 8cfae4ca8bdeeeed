"""One party's model and data, a round at a time. `disco train` and `disco join` both drive this."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from disco_py.data import Corpus
from disco_py.model.device import Hardware
from disco_py.model.memory import check_memory
from disco_py.model.store import Model, build_model
from disco_py.model.weights import describe, get_weights, set_weights
from disco_py.protocol.layout import Vector
from disco_py.protocol.scores import Score
from disco_py.task.schema import Task
from disco_py.task.tokenizer import Tokenizer
from disco_py.training.trainer import Trainer


class Learner:
    def __init__(
        self, task: Task, tokenizer: Tokenizer, corpus: Corpus, seed: int, hardware: Hardware
    ) -> None:
        check_memory(task, tokenizer.vocab_size, hardware)
        self.spec, self.seed = task.training, seed
        self.model = build_model(task.model, tokenizer)
        self.layout = describe(self.model.module)
        self.trainer = Trainer(self.model, task.training, task.total_steps, hardware)
        self.corpus, held_out = corpus.split(seed)
        size = self.spec.batch_size
        self.held_out = held_out.sample(size, self.spec.eval_batches) if held_out else []
        self.probe = self.corpus.sample(size, 1)
        self.batches = self.corpus.batches(size, seed)

    def seek(self, place: Mapping[str, Any]) -> None:
        """Go on in the data from a saved `batches.place()`."""
        self.batches = self.corpus.batches(self.spec.batch_size, self.seed, place)

    def train(
        self, weights: Vector, round: int, go_on: Callable[[int], bool]
    ) -> tuple[Vector, Score]:
        """Train from `weights` in `round` (from 1). After each step, `go_on(steps)` can end it."""
        set_weights(self.model.module, weights)
        device, score = self.model.module.device, Score()
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed((self.seed * 1_000_003 + round) % 2**63)  # for dropout
            for step in range(self.spec.steps_per_round):
                number = (round - 1) * self.spec.steps_per_round + step
                score += self.trainer.step(self.batches, number)
                if not go_on(step + 1):
                    break
        return get_weights(self.model.module), score

    def with_weights(self, weights: Vector) -> Model:
        set_weights(self.model.module, weights)
        return self.model

    def judge(self, weights: Vector) -> tuple[Score, float]:
        """The score on held-out data, and the loss on a fixed batch of the training data.

        The second tells a damaged model from one that merely overfits.
        """
        set_weights(self.model.module, weights)
        objective = self.trainer.objective
        return objective.score(self.held_out), objective.score(self.probe).loss
