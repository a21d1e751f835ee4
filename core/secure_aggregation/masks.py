"""The messages and keys of pairwise masking (Bonawitz 2017). Every secret has 256 bits."""

import hashlib
from collections.abc import Collection
from functools import cached_property, lru_cache

import shamirs
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fedledger.crypto.csprng import Csprng
from fedledger.crypto.seeds import derive
from fedledger.errors import Malformed
from fedledger.protocol.document import Document, Hash, Hex, from_hex, to_hex
from fedledger.protocol.layout import Array
from fedledger.secure_aggregation.graph import SecAggGraph

SECRET_SIZE = 32
# Two shares and their authentication tag. The hash of each share follows them, for the aggregator.
SEALED_SIZE = 2 * SECRET_SIZE + 16
# The largest prime that fits a secret's bytes.
_MODULUS = 2**256 - 189
# Masks are made in pieces that stay in the processor's cache.
_PIECE = 2**15


class PublicKeys(Document):
    """A node's public keys for one round, and the hash of the seed of its own mask."""

    mask_key: Hash
    cipher_key: Hash
    seed_hash: Hash
    signature: Hex = "0x"

    @property
    def content(self) -> bytes:
        return from_hex(self.mask_key + self.cipher_key[2:] + self.seed_hash[2:])

    def vouched(self, graph: SecAggGraph, node: int) -> bool:
        return graph.signed(node, "advert", self.content, from_hex(self.signature)) and all(
            map(_usable, (self.mask_key, self.cipher_key))
        )


class KeyList(Document):
    adverts: dict[int, PublicKeys]

    @cached_property
    def digest(self) -> bytes:
        """Each masked update starts with this, so that only updates under one set of masks are summed."""
        return hashlib.sha256(
            b"".join(it.to_bytes(4) + self.adverts[it].content for it in sorted(self.adverts))
        ).digest()

    def of(self, nodes: Collection[int]) -> "KeyList":
        return KeyList(adverts={node: self.adverts[node] for node in nodes})

    def check(self, graph: SecAggGraph) -> None:
        graph.require_enough(self.adverts)
        if forged := [node for node, advert in self.adverts.items() if not advert.vouched(graph, node)]:
            raise Malformed(f"node {forged[0]} did not sign those keys")


class Parcels(Document):
    """Something for or from each of some nodes, with a list of nodes where the stage needs one."""

    nodes: list[int] = []
    parcels: dict[int, Hex] = {}


def private_key(secret: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(secret)


def public_key(secret: bytes) -> str:
    return to_hex(private_key(secret).public_key().public_bytes_raw())


def agreed(private: X25519PrivateKey, public: str, purpose: str) -> bytes:
    return derive(private.exchange(X25519PublicKey.from_public_bytes(from_hex(public))), purpose)


def add_mask(words: Array, seed: bytes, subtract: bool = False) -> None:
    """In place, modulo 2 ** 32."""
    stream = Csprng(seed)
    for start in range(0, len(words), _PIECE):
        piece = words[start : start + _PIECE]
        (piece.__isub__ if subtract else piece.__iadd__)(stream.words(len(piece), 4))


def add_pair_masks(words: Array, node: int, secret: bytes, others: KeyList) -> None:
    """The lower node of a pair adds their mask, and the higher takes it away."""
    private = private_key(secret)
    for other, advert in others.adverts.items():
        add_mask(words, agreed(private, advert.mask_key, "mask"), subtract=other < node)


def split(secret: bytes, graph: SecAggGraph, node: int) -> dict[int, bytes]:
    """A share for each neighbour."""
    holders = sorted(graph.neighbours(node))
    shares = shamirs.shares(int.from_bytes(secret), len(holders), _MODULUS, graph.threshold)
    return {holder: share.value.to_bytes(SECRET_SIZE) for holder, share in zip(holders, shares, strict=True)}


def share_hash(share: bytes) -> bytes:
    """A dealer's commitment to a share, by which a wrong one is told from the true one."""
    return hashlib.sha256(b"share" + share).digest()


def combine(shares: dict[int, bytes], graph: SecAggGraph, node: int) -> bytes:
    places = {holder: place for place, holder in enumerate(sorted(graph.neighbours(node)), 1)}
    chosen = sorted(shares.items())[: graph.threshold]
    points = [shamirs.share(places[holder], int.from_bytes(share) % _MODULUS, _MODULUS) for holder, share in chosen]
    return int(shamirs.interpolate(points)).to_bytes(SECRET_SIZE)


@lru_cache(maxsize=4096)
def _usable(public: str) -> bool:
    """A key of small order agrees on zeros with anyone, and the library refuses it."""
    try:
        return bool(agreed(private_key(bytes(SECRET_SIZE)), public, ""))
    except ValueError:
        return False
