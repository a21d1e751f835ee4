"""SHA-256 Merkle trees in the form that OpenZeppelin's MerkleProof checks.

Pairs are hashed in sorted order, so a leaf must carry its own index. The first byte tells a leaf from a pair.
"""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import NamedTuple

SALT_SIZE = 16


class Opening(NamedTuple):
    """One chunk and the path to its root, as the contract takes them."""

    place: int
    salt: bytes
    payload: bytes
    proof: list[bytes]


def leaf(index: int, *parts: bytes | memoryview) -> bytes:
    """The hash of the leaf at `index`, whose content is the parts joined."""
    return sha256(b"".join((b"\x00", index.to_bytes(4), *parts))).digest()


def leaves(chunks: Iterable[bytes]) -> list[bytes]:
    """The leaf hashes of a tree with these contents."""
    return [leaf(index, chunk) for index, chunk in enumerate(chunks)]


def open_chunk(chunks: Sequence[bytes], index: int) -> Opening:
    """Opens one chunk of a tree without salts."""
    return Opening(index, bytes(SALT_SIZE), chunks[index], proof(leaves(chunks), index))


def root(leaves: Sequence[bytes]) -> bytes:
    """The root over these leaf hashes. An empty tree's is all zeros."""
    level = leaves or [bytes(32)]
    while len(level) > 1:
        level = _parents(level)
    return level[0]


def proof(leaves: Sequence[bytes], index: int) -> list[bytes]:
    """The siblings on the way from one leaf to the root."""
    path = []
    while len(leaves) > 1:
        if index ^ 1 < len(leaves):
            path.append(leaves[index ^ 1])
        leaves, index = _parents(leaves), index // 2
    return path


def _parents(level: Sequence[bytes]) -> list[bytes]:
    pairs = zip(level[::2], level[1::2], strict=False)
    parents = [sha256(b"\x01" + (a + b if a < b else b + a)).digest() for a, b in pairs]
    return [*parents, level[-1]] if len(level) % 2 else parents
