"""Private set intersection by Diffie-Hellman in ristretto255 (Meadows 1986), for semi-honest parties.

Each party hashes its items to points and multiplies them by a secret scalar. Multiplication commutes, so an item
that both hold gives the same point once both have multiplied it. A list of points is 32 bytes a point, end to end.
Whoever compares the lists learns the intersection and both sizes, and can probe with items that it invents.
"""

import hashlib
from collections.abc import Iterable

import rbcl

from fedledger.errors import Malformed

POINT_SIZE = 32


class PsiKey:
    """One party's secret scalar, derived from a seed that must serve for one intersection only."""

    def __init__(self, seed: bytes) -> None:
        self._scalar = rbcl.crypto_core_ristretto255_scalar_reduce(hashlib.sha512(b"psi key" + seed).digest())

    def blind(self, items: Iterable[bytes]) -> tuple[bytes, list[int]]:
        """Returns the party's own items as points to send, and for each point the index of its item.

        The points are sorted, which hides the items' order.
        """
        hashes = (hashlib.sha512(b"psi item" + item).digest() for item in items)
        points = [self._multiply(rbcl.crypto_core_ristretto255_from_hash(digest)) for digest in hashes]
        order = sorted(range(len(points)), key=points.__getitem__)
        return b"".join(points[index] for index in order), order

    def reblind(self, points: bytes) -> bytes:
        """Multiplies the other party's points, and keeps their order."""
        return b"".join(map(self._multiply, _split(points)))

    def _multiply(self, point: bytes) -> bytes:
        try:
            return bytes(rbcl.crypto_scalarmult_ristretto255(self._scalar, point))
        except RuntimeError:
            raise Malformed("a list of blinded items holds something that is no point of the group") from None


def matches(first: bytes, second: bytes) -> dict[int, int]:
    """Compares two lists that both parties have multiplied. Maps a position in `first` to its match in `second`."""
    positions = {point: position for position, point in enumerate(_split(second))}
    return {position: positions[point] for position, point in enumerate(_split(first)) if point in positions}


def _split(points: bytes) -> list[bytes]:
    if len(points) % POINT_SIZE:
        raise Malformed("a list of blinded items is cut short")
    return [points[start : start + POINT_SIZE] for start in range(0, len(points), POINT_SIZE)]
