"""Outer optimizers: from the averaged update and their state, to the model's step and new state.

They change none of their arguments, so a round that is abandoned leaves no trace.
"""

from collections.abc import Callable, Mapping

import numpy as np

from disco_py.protocol.layout import Vector
from disco_py.task.schema import FederationSpec

State = Mapping[str, Vector]
Outer = Callable[[Vector, State, FederationSpec, int], tuple[Vector, State]]

ADAM_BETA2, ADAM_EPSILON = 0.99, 1e-3
ZERO = np.zeros(1, np.float32)


def average(update: Vector, state: State, spec: FederationSpec, round: int) -> tuple[Vector, State]:
    """FedAvg."""
    rate = spec.outer_learning_rate or 1.0
    return update if rate == 1 else rate * update, {}


def nesterov(
    update: Vector, state: State, spec: FederationSpec, round: int
) -> tuple[Vector, State]:
    """DiLoCo."""
    momentum = spec.outer_momentum * state.get("momentum", ZERO) + update
    step = (spec.outer_learning_rate or 0.8) * (update + spec.outer_momentum * momentum)
    return step.astype(np.float32, copy=False), {"momentum": momentum}


def adam(update: Vector, state: State, spec: FederationSpec, round: int) -> tuple[Vector, State]:
    """FedAdam, with Adam's correction for the first rounds."""
    beta = spec.outer_momentum
    momentum = beta * state.get("momentum", ZERO) + (1 - beta) * update
    variance = ADAM_BETA2 * state.get("variance", ZERO) + (1 - ADAM_BETA2) * update * update
    spread = np.sqrt(variance / (1 - ADAM_BETA2**round)) + ADAM_EPSILON
    step = (spec.outer_learning_rate or 0.03) / (1 - beta**round) * momentum / spread
    return step, {"momentum": momentum, "variance": variance}


OUTER_OPTIMIZERS: dict[str, Outer] = {"average": average, "nesterov": nesterov, "adam": adam}
