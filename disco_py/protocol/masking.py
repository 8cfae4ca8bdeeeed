"""The participant's half of secure aggregation (Bonawitz et al. 2017; Bell et al. 2020).

A summand is hidden twice: under a mask shared with each neighbour, which cancels in the sum, and
under a mask of its own. Neighbours hold Shamir shares of the secrets behind both. For a party whose
summand arrived they reveal the own mask, and for one that dropped out the shared masks: never both.

One exchange of keys and shares serves the three sums of a round. Each sum has secrets of its own.
"""

import hashlib
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from disco_py.protocol import shamir
from disco_py.protocol.lanes import Integers, apply_mask
from disco_py.protocol.messages import SUMS, Keys, Peers, ProtocolError, Sum

BOX_SIZE = 2 * len(SUMS) * shamir.SIZE + 16  # two shares for each sum, and the tag


def threshold(neighbourhood: int) -> int:
    """More than half of a party and its neighbours."""
    return neighbourhood // 2 + 1


def agree(private: X25519PrivateKey, public: bytes, purpose: bytes) -> bytes:
    try:
        secret = private.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise ProtocolError("a public key is not valid") from None
    return HKDF(SHA256(), 32, salt=None, info=b"disco-py " + purpose).derive(secret)


def commitment(seed: bytes) -> bytes:
    return hashlib.sha256(b"disco-py seed " + seed).digest()


def public_bytes(private: X25519PrivateKey) -> bytes:
    return private.public_key().public_bytes_raw()


class Masker:
    """One party in one attempt at a round. It refuses whatever would expose its summands."""

    def __init__(self, floor: int) -> None:
        self.floor = floor
        self.channel = X25519PrivateKey.generate()
        self.pair_secrets = [shamir.new_secret() for _ in SUMS]
        self.pair_keys = [X25519PrivateKey.from_private_bytes(s) for s in self.pair_secrets]
        self.seeds = [shamir.new_secret() for _ in SUMS]
        self.keys = Keys(
            channel=public_bytes(self.channel),
            masks=[public_bytes(key) for key in self.pair_keys],
            seeds=[commitment(seed) for seed in self.seeds],
        )
        self.index = self.parties = 0
        self.neighbours: dict[int, Keys] = {}
        self.ciphers: dict[int, ChaCha20Poly1305] = {}
        self.held: dict[int, bytes] = {}
        self.masked: dict[Sum, set[int]] = {}
        self.revealed: set[Sum] = set()

    def share(self, peers: Peers) -> list[bytes]:
        """A sealed box of shares for each neighbour, in their order."""
        neighbours = dict(zip(peers.neighbours, peers.keys, strict=False))
        distinct = len(neighbours) == len(peers.neighbours) == len(peers.keys)
        if self.held or not distinct or peers.index in neighbours:
            raise ProtocolError("the list of neighbours is repeated or inconsistent")
        if len(neighbours) < min(peers.parties - 1, degree(peers.parties)):
            raise ProtocolError(f"{len(neighbours)} neighbours are too few to hide among")
        self.index, self.parties, self.neighbours = peers.index, peers.parties, neighbours
        holders = [self.index, *neighbours]
        self._check(set(holders), peers.parties)
        shares = [
            shamir.split(secret, threshold(len(holders)), holders)
            for pair in zip(self.seeds, self.pair_secrets, strict=True)
            for secret in pair
        ]
        bundles = {holder: b"".join(share[holder] for share in shares) for holder in holders}
        self.held[self.index] = bundles.pop(self.index)
        for other, keys in neighbours.items():
            self.ciphers[other] = ChaCha20Poly1305(agree(self.channel, keys.channel, b"channel"))
        return [
            self.ciphers[other].encrypt(_nonce(self.index, other), bundle, None)
            for other, bundle in bundles.items()
        ]

    def hold(self, senders: Sequence[int], boxes: Sequence[bytes]) -> None:
        for sender, box in zip(senders, boxes, strict=False):
            try:
                self.held[sender] = self.ciphers[sender].decrypt(
                    _nonce(sender, self.index), box, None
                )
            except (KeyError, InvalidTag):
                continue  # its other neighbours may still hold enough shares

    def mask(self, name: Sum, summand: list[Integers], among: Sequence[int], parties: int) -> None:
        """Hide `summand`, in place, for a sum in which the neighbours `among` take part."""
        if name in self.masked:
            raise ProtocolError(f"the {name} sum was asked for twice")
        self._check({self.index, *among}, parties)
        self.masked[name] = {self.index, *among}
        number = SUMS.index(name)
        apply_mask(summand, self.seeds[number], 1)
        for other in self.masked[name] - {self.index}:
            key = agree(self.pair_keys[number], self.neighbours[other].masks[number], b"mask")
            apply_mask(summand, key, 1 if self.index < other else -1)

    def reveal(self, name: Sum, survivors: Sequence[int], parties: int) -> dict[int, bytes]:
        """For itself and each neighbour in the sum, one share: which depends on who survived."""
        if name in self.revealed or name not in self.masked:
            raise ProtocolError(f"shares of the {name} sum were asked for twice, or too early")
        alive = {self.index, *survivors} & self.masked[name]
        self._check(alive, parties)
        self.revealed.add(name)
        shares = {}
        for owner in self.masked[name] & self.held.keys():
            start = (2 * SUMS.index(name) + (owner not in alive)) * shamir.SIZE
            shares[owner] = self.held[owner][start : start + shamir.SIZE]
        return shares

    def _check(self, present: set[int], claimed: int) -> None:
        neighbourhood = {self.index, *self.neighbours}
        if not present <= neighbourhood or len(present) < threshold(len(neighbourhood)):
            raise ProtocolError("a sum includes strangers, or under half of the neighbours")
        # Where everyone is a neighbour this is a count; otherwise it bounds the aggregator's claim.
        parties = min(claimed, self.parties - len(neighbourhood - present))
        if parties < self.floor:
            raise ProtocolError(f"a sum of {parties} parties is below the floor of {self.floor}")


def degree(parties: int) -> int:
    """How many neighbours each party has, unless there are fewer others than that."""
    return 4 * max(6, (parties - 1).bit_length())


def _nonce(sender: int, recipient: int) -> bytes:
    return sender.to_bytes(6, "little") + recipient.to_bytes(6, "little")
