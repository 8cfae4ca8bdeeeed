"""The third sum of a round: how participants judge the model it proposes."""

import math
from dataclasses import dataclass

from disco_py.protocol.codec import STATISTIC_STEP, statistics
from disco_py.protocol.lanes import Integers, Lane, zeros

LANES = [Lane(3, 64)]  # held-out tokens, their summed loss, and votes against the model
MAX_LOSS = 1e4  # a token; a sum above it is garbage


@dataclass(frozen=True)
class Score:
    """A loss summed over some number of tokens."""

    total: float = 0.0
    tokens: int = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(self.total + other.total, self.tokens + other.tokens)

    @property
    def loss(self) -> float:
        """Mean cross-entropy in nats."""
        return self.total / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    def plausible(self, max_tokens: int) -> bool:
        return 0 <= self.tokens <= max_tokens and 0 <= self.total <= MAX_LOSS * self.tokens


def is_ruined(before: float, after: float) -> bool:
    """Whether a loss rose by more than training ever raises it in a round. NaN counts."""
    return not after <= before + max(0.5, 0.1 * before)


def score_summand(held_out: Score, ruined: bool, parties: int) -> list[Integers]:
    summand = zeros(LANES)
    total = min(MAX_LOSS * held_out.tokens, held_out.total)
    summand[0][:] = [held_out.tokens, *statistics([total], parties), ruined]
    return summand


def read_score(total: list[Integers]) -> Score:
    """The tokens and loss with which both a sketch and a score begin."""
    return Score(int(total[0][1]) * STATISTIC_STEP, int(total[0][0]))
