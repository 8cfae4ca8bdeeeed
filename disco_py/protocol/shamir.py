"""Shamir's secret sharing over the prime 2^255 - 19. Secrets and shares are 32 bytes."""

import math
import secrets
from collections.abc import Iterable, Mapping

PRIME = 2**255 - 19
SIZE = 32


def new_secret() -> bytes:
    return _to_bytes(secrets.randbelow(PRIME))


def split(secret: bytes, threshold: int, holders: Iterable[int]) -> dict[int, bytes]:
    """A share for each holder (numbered from 0). Fewer than `threshold` of them say nothing."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret, "little"))
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = value * (holder + 1) + coefficient
        shares[holder] = _to_bytes(value)
    return shares


def recover(shares: Mapping[int, bytes]) -> bytes:
    """The secret, from at least `threshold` shares by holder: Lagrange's polynomial at 0."""
    numerator, denominator = 0, 1
    for holder, share in shares.items():
        others = [other for other in shares if other != holder]
        above = int.from_bytes(share, "little") * math.prod(other + 1 for other in others)
        below = math.prod(other - holder for other in others)
        numerator = (numerator * below + above * denominator) % PRIME
        denominator = denominator * below % PRIME
    return _to_bytes(numerator * pow(denominator, -1, PRIME))


def _to_bytes(value: int) -> bytes:
    return (value % PRIME).to_bytes(SIZE, "little")
