"""The aggregator's half of secure aggregation: who neighbours whom, and taking masks off a sum."""

from collections.abc import Collection, Mapping, Sequence

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from disco_py.protocol import shamir
from disco_py.protocol.lanes import Integers, apply_mask
from disco_py.protocol.masking import agree, commitment, degree, public_bytes, threshold
from disco_py.protocol.messages import SUMS, Keys, Sum

_PROBE = X25519PrivateKey.generate()


class UnmaskingError(Exception):
    """The masks cannot, or must not, be taken off. The message says why."""


class WrongShareError(UnmaskingError):
    pass


def check_keys(keys: Keys) -> None:
    """Refuse keys that would fail in every neighbour's hands."""
    for key in (keys.channel, *keys.masks):
        agree(_PROBE, key, b"probe")


class Ring:
    """Parties 0, 1, ... in a circle, each a neighbour of the nearest on either side."""

    def __init__(self, keys: Sequence[Keys]) -> None:
        self.keys, count = keys, len(keys)
        self.reach = degree(count) // 2
        self.neighbours = [
            sorted(
                {(party + offset) % count for offset in range(-self.reach, self.reach + 1)}
                - {party}
            )
            for party in range(count)
        ]

    def near(self, party: int, among: Collection[int]) -> list[int]:
        return [other for other in self.neighbours[party] if other in among]

    def check(self, alive: Collection[int], dropped: Collection[int] = ()) -> None:
        """Raise unless a sum of `alive` can be unmasked, and would reveal no smaller sum."""
        for party in (*alive, *dropped):
            holders = len(self.near(party, alive)) + (party in alive)
            if holders < self._threshold(party):
                size = len(self.neighbours[party]) + 1
                raise UnmaskingError(f"only {holders} in a group of {size} are left")
        order = sorted(alive)
        gaps = (b - a for a, b in zip(order, [*order[1:], order[0] + len(self.keys)], strict=True))
        if sum(gap > self.reach for gap in gaps) > 1:
            raise UnmaskingError("dropouts have cut the participants into separate groups")

    def unmask(
        self,
        name: Sum,
        total: list[Integers],
        alive: Collection[int],
        dropped: Collection[int],
        revealed: Mapping[int, Mapping[int, bytes]],
    ) -> None:
        """Take the masks off `total`, with the shares that each holder `revealed`, by owner."""
        number = SUMS.index(name)
        for party in alive:
            seed = self._recover(party, revealed)
            if commitment(seed) != self.keys[party].seeds[number]:
                raise WrongShareError("a participant sent a wrong share")
            apply_mask(total, seed, -1)
        for party in dropped:
            private = X25519PrivateKey.from_private_bytes(self._recover(party, revealed))
            if public_bytes(private) != self.keys[party].masks[number]:
                raise WrongShareError("a participant sent a wrong share")
            for other in self.near(party, alive):
                key = agree(private, self.keys[other].masks[number], b"mask")
                apply_mask(total, key, 1 if party < other else -1)

    def _threshold(self, party: int) -> int:
        return threshold(len(self.neighbours[party]) + 1)

    def _recover(self, owner: int, revealed: Mapping[int, Mapping[int, bytes]]) -> bytes:
        holders = [h for h in (owner, *self.neighbours[owner]) if owner in revealed.get(h, ())]
        needed = self._threshold(owner)
        if len(holders) < needed:
            raise UnmaskingError(f"only {len(holders)} of the {needed} shares needed arrived")
        return shamir.recover({holder: revealed[holder][owner] for holder in holders[:needed]})
