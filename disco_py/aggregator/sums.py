"""Adding participants' integer vectors, with masks or without: the round cannot tell which."""

import secrets
from collections.abc import Callable, Mapping, Sequence

from disco_py.aggregator.members import (
    AbandonedError,
    BadSumError,
    Member,
    RejectedError,
    Steps,
    Wait,
    willing,
)
from disco_py.protocol.codec import Plan
from disco_py.protocol.frames import Payload
from disco_py.protocol.lanes import Integers, Lane, add_packed, packed_size, signed, zeros
from disco_py.protocol.masking import BOX_SIZE
from disco_py.protocol.messages import (
    Collect,
    Inbox,
    Keys,
    Peers,
    Phase,
    Reveal,
    Shares,
    Sum,
    Summand,
    Unmask,
)
from disco_py.protocol.unmasking import Ring, UnmaskingError, WrongShareError

PHASES: dict[Sum, Phase] = {"sketch": "averaging", "update": "averaging", "score": "scoring"}


class Sums:
    """The sums of one attempt. Only those who were in one sum go on to the next."""

    def __init__(self, attempt: int, members: Sequence[Member], minimum: int) -> None:
        self.attempt, self.minimum = attempt, minimum
        self.members = list(members)
        self.ring: Ring | None = None
        self.index: dict[Member, int] = {}

    def exchange_keys(self, keys: Mapping[Member, Keys]) -> Steps[None]:
        """Turn masking on: seat everyone in a ring at random, and relay their sealed shares."""
        secrets.SystemRandom().shuffle(self.members)
        self.index = {member: index for index, member in enumerate(self.members)}
        ring = self.ring = Ring([keys[member] for member in self.members])
        for member, index in self.index.items():
            neighbours = ring.neighbours[index]
            member.link.send(
                Peers(
                    attempt=self.attempt,
                    index=index,
                    parties=len(self.members),
                    neighbours=neighbours,
                    keys=[ring.keys[other] for other in neighbours],
                )
            )
        boxes: dict[int, dict[int, bytes]] = {}

        def accept(member: Member, shares: Shares, _: Payload) -> None:
            recipients = ring.neighbours[self.index[member]]
            if [len(box) for box in shares.boxes] != [BOX_SIZE] * len(recipients):
                raise RejectedError("its shares are not one box for each neighbour")
            boxes[self.index[member]] = dict(zip(recipients, shares.boxes, strict=True))

        wait = Wait("masking", set(self.members), Shares, accept)
        yield wait
        self.members = wait.answered
        for member in self.members:
            index = self.index[member]
            senders = ring.near(index, boxes)
            inbox = [boxes[sender][index] for sender in senders]
            member.link.send(Inbox(attempt=self.attempt, senders=senders, boxes=inbox))

    def gather(self) -> list[Member]:
        """Those who can be asked for the next sum."""
        self.members = willing(self.members, self.minimum)
        self._check(self.members)
        return self.members

    def collect(
        self,
        name: Sum,
        size: int,
        accept: Callable[[Member, Payload], None],
        plan: Plan | None = None,
        download: int = 0,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Steps[None]:
        """Hand `accept` a payload of `size` bytes from each of those last gathered."""
        asked = self._indices(self.members)
        for member in self.members:
            member.link.send(
                Collect(
                    attempt=self.attempt,
                    sum=name,
                    parties=len(self.members),
                    neighbours=self._near(member, asked),
                    plan=plan,
                )
            )
        meanwhile()

        def check(member: Member, _: Summand, payload: Payload) -> None:
            if len(payload) != size:
                raise RejectedError(f"its {name} has {len(payload)} bytes, not {size}")
            accept(member, payload)

        wait = Wait(PHASES[name], set(self.members), Summand, check, name, size + download)
        yield wait
        self.members = wait.answered
        if len(self.members) < max([self.minimum, *(member.floor for member in self.members)]):
            raise AbandonedError(f"only {len(self.members)} sent their {name}, which is too few")

    def add(
        self,
        name: Sum,
        lanes: Sequence[Lane],
        inspect: Callable[[Member, Payload], None] = lambda member, payload: None,
        plan: Plan | None = None,
        download: int = 0,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Steps[list[Integers]]:
        """The sum over those last gathered who answer. `inspect` sees any that have no mask."""
        total, asked = zeros(lanes), self.members

        def accept(member: Member, payload: Payload) -> None:
            if self.ring is None:
                inspect(member, payload)
            add_packed(lanes, total, payload[:])

        yield from self.collect(name, packed_size(lanes), accept, plan, download, meanwhile)
        if self.ring is not None:
            yield from self._unmask(self.ring, name, total, asked)
        return signed(lanes, total)

    def _unmask(
        self, ring: Ring, name: Sum, total: list[Integers], asked: list[Member]
    ) -> Steps[None]:
        alive = self._indices(self.members)
        dropped = self._indices(asked) - alive
        self._check(self.members, dropped)
        for member in self.members:
            survivors = self._near(member, alive)
            member.link.send(
                Unmask(attempt=self.attempt, sum=name, parties=len(alive), survivors=survivors)
            )
        revealed: dict[int, dict[int, bytes]] = {}

        def accept(member: Member, reveal: Reveal, _: Payload) -> None:
            revealed[self.index[member]] = dict(zip(reveal.owners, reveal.shares, strict=False))

        yield Wait(PHASES[name], set(self.members), Reveal, accept, name)
        try:
            ring.unmask(name, total, alive, dropped, revealed)
        except WrongShareError as error:
            raise BadSumError(str(error)) from None
        except UnmaskingError as error:
            raise AbandonedError(str(error)) from None

    def _check(self, members: list[Member], dropped: set[int] | None = None) -> None:
        if not members:
            raise AbandonedError("too few participants are left")
        try:
            if self.ring is not None:
                self.ring.check(self._indices(members), dropped or ())
        except UnmaskingError as error:
            raise AbandonedError(str(error)) from None

    def _indices(self, members: list[Member]) -> set[int]:
        return {self.index[member] for member in members} if self.ring else set()

    def _near(self, member: Member, among: set[int]) -> list[int]:
        return self.ring.near(self.index[member], among) if self.ring else []
