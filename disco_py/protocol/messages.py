"""Every message, in the order of a run. docs/protocol.md says when each is sent.

A model is known by a random number: that of the attempt at a round which made it. The start is 0.
"""

import math
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field

from disco_py.errors import DiscoError
from disco_py.protocol.codec import Plan
from disco_py.protocol.layout import Layout
from disco_py.protocol.scores import Score
from disco_py.task.base import Pins
from disco_py.task.section import Section

VERSION = 1
START = 0
MAX_PARTIES = 2**17

Sum = Literal["sketch", "update", "score"]
SUMS: tuple[Sum, ...] = get_args(Sum)
Phase = Literal[
    "starting", "waiting", "training", "masking", "averaging", "scoring", "saving", "done", "failed"
]

Number = Annotated[int, Field(ge=0, lt=2**53)]
Party = Annotated[int, Field(ge=0, le=MAX_PARTIES)]
Parties = Annotated[list[Party], Field(max_length=256)]
Key = Annotated[bytes, Field(min_length=32, max_length=32)]
Boxes = Annotated[list[Annotated[bytes, Field(max_length=256)]], Field(max_length=256)]
Text = Annotated[str, Field(max_length=2000)]


class ProtocolError(DiscoError):
    """The other side sent something that the protocol does not allow."""


class Message(Section):
    pass


class InRound(Message):
    attempt: Number


class Keys(Section):
    channel: Key
    """The X25519 key to which shares are sealed."""
    masks: list[Key] = Field(min_length=len(SUMS), max_length=len(SUMS))
    """For each sum, the X25519 key from which masks with neighbours are agreed."""
    seeds: list[Key] = Field(min_length=len(SUMS), max_length=len(SUMS))
    """For each sum, the hash of the seed of the party's own mask."""


class RoundMetrics(Section):
    """A line of metrics.jsonl."""

    round: Number
    train_loss: float | None
    """Under differential privacy no loss and no count of tokens is known."""
    held_out_loss: float | None = None
    eval_loss: float | None = None
    participants: Number
    tokens: Number
    seconds: float
    tokens_per_second: float
    bytes_up: Number = 0
    bytes_down: Number = 0

    @classmethod
    def of(
        cls,
        round: int,
        seconds: float,
        trained: Score,
        held_out: Score,
        public: Score,
        participants: int = 1,
        traffic: tuple[int, int] = (0, 0),
    ) -> Self:
        return cls(
            round=round,
            train_loss=trained.loss if trained.tokens else None,
            held_out_loss=held_out.loss if held_out.tokens else None,
            eval_loss=public.loss if public.tokens and math.isfinite(public.total) else None,
            participants=participants,
            tokens=trained.tokens,
            seconds=seconds,
            tokens_per_second=trained.tokens / max(seconds, 1e-6),
            bytes_up=traffic[0],
            bytes_down=traffic[1],
        )


# From a participant


class Hello(Message):
    task: Text
    token: Text
    identity: Text
    """A secret of the participant's own choosing, the same when it reconnects."""
    floor: Party
    """The fewest parties it will be summed with."""


class Ready(Message):
    """Its model and data are loaded."""

    models: list[Number] = Field(max_length=2)
    """The models it holds."""


class Synced(Message):
    """It has caught up, and can take part in a round."""


class Trained(InRound):
    keys: Keys | None


class Shares(InRound):
    boxes: Boxes


class Summand(InRound):
    """Payload: the packed lanes, or float32 weights for a lossless update with no masking."""

    sum: Sum


class Reveal(InRound):
    sum: Sum
    owners: Parties
    shares: list[Key] = Field(max_length=256)


# From the aggregator


class Welcome(Message):
    run: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    task: dict[str, Any]
    seed: Number
    tokenizer: dict[Text, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]]
    """The SHA-256 of each of its files."""
    base: Pins = Field(default_factory=dict)
    """The files of the pretrained model, if the task has one."""
    layout: Layout


class Use(Message):
    """Go on from a model the participant holds, or from the start."""

    model: Number


class Weights(Message):
    """Payload: a whole model in float32; or with a plan, the codes of its change from the last."""

    model: Number
    plan: Plan | None
    proposed: bool = False
    """To be scored, and adopted only on a later `Use`."""


class Sync(Message):
    """Asks for `Synced` once everything before it has been read."""


class Status(Message):
    phase: Phase
    round: Number
    """Rounds finished."""
    present: Party
    awaited: Party


class Train(InRound):
    round: Number


class WrapUp(InRound):
    """Stop after the step in progress."""


class Peers(InRound):
    index: Party
    parties: Party
    neighbours: Parties
    keys: list[Keys] = Field(max_length=256)


class Inbox(InRound):
    senders: Parties
    boxes: Boxes


class Collect(InRound):
    sum: Sum
    parties: Annotated[Party, Field(ge=1)]
    neighbours: Parties
    plan: Plan | None = None


class Unmask(InRound):
    sum: Sum
    parties: Party
    survivors: Parties


class Report(Message):
    metrics: RoundMetrics


class Notice(Message):
    """Why a round was abandoned, or this participant's part in it was rejected."""

    reason: Text


class Done(Message):
    """The model it now holds is the final one."""


class Goodbye(Message):
    reason: Text
    retry: bool
    """Whether connecting again can help."""


UP: tuple[type[Message], ...] = (Hello, Ready, Synced, Trained, Shares, Summand, Reveal)
DOWN: tuple[type[Message], ...] = (
    *(Welcome, Use, Weights, Sync, Status, Train, WrapUp, Peers, Inbox, Collect, Unmask),
    *(Report, Notice, Done, Goodbye),
)
