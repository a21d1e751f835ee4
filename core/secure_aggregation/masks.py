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
        """The bytes that the node signs."""
        return from_hex(self.mask_key + self.cipher_key[2:] + self.seed_hash[2:])

    def vouched(self, graph: SecAggGraph, node: int) -> bool:
        """Whether this node signed these keys, and they are usable."""
        return graph.signed(node, "advert", self.content, from_hex(self.signature)) and all(
            map(_usable, (self.mask_key, self.cipher_key))
        )


class KeyList(Document):
    """The public keys of a round's nodes."""

    adverts: dict[int, PublicKeys]

    @cached_property
    def digest(self) -> bytes:
        """The list's hash. Each masked update starts with it, so only updates under one set of masks are summed."""
        return hashlib.sha256(
            b"".join(node.to_bytes(4) + self.adverts[node].content for node in sorted(self.adverts))
        ).digest()

    def of(self, nodes: Collection[int]) -> "KeyList":
        """Returns the list of just these nodes."""
        return KeyList(adverts={node: self.adverts[node] for node in nodes})

    def check(self, graph: SecAggGraph) -> None:
        """Raises `Malformed` unless it holds enough nodes, each of which signed its keys."""
        graph.require_enough(self.adverts)
        forged = [node for node, advert in self.adverts.items() if not advert.vouched(graph, node)]
        if forged:
            raise Malformed(f"node {forged[0]} did not sign those keys")


class EncryptedShares(Document):
    """A node's secret shares for each neighbour, encrypted to that neighbour and followed by their hashes."""

    shares: dict[int, Hex]


class ShareDelivery(Document):
    """The nodes that dealt their shares, and what each neighbour among them encrypted to this node."""

    nodes: list[int]
    shares: dict[int, Hex]


class SurvivorList(Document):
    """The nodes whose masked updates came."""

    nodes: list[int]


class SurvivorSignatures(Document):
    """Each node's signature on the list of survivors."""

    signatures: dict[int, Hex]


class UnmaskShares(Document):
    """What a node gives up: its own seed, and for each neighbour a share of its seed or else of its mask key."""

    shares: dict[int, Hex]


def private_key(secret: bytes) -> X25519PrivateKey:
    """Returns the X25519 key of a secret."""
    return X25519PrivateKey.from_private_bytes(secret)


def public_key(secret: bytes) -> str:
    """Returns the X25519 public key of a secret, in hexadecimal."""
    return to_hex(private_key(secret).public_key().public_bytes_raw())


def agreed(private: X25519PrivateKey, public: str, purpose: str) -> bytes:
    """Derives a key for one purpose from a Diffie-Hellman exchange."""
    return derive(private.exchange(X25519PublicKey.from_public_bytes(from_hex(public))), purpose)


def add_mask(words: Array, seed: bytes, subtract: bool = False) -> None:
    """Adds a seed's pseudorandom mask to `words`, in place and modulo 2 ** 32."""
    stream = Csprng(seed)
    for start in range(0, len(words), _PIECE):
        piece = words[start : start + _PIECE]
        mask = stream.words(len(piece), 4)
        if subtract:
            piece -= mask
        else:
            piece += mask


def add_pair_masks(words: Array, node: int, secret: bytes, others: KeyList) -> None:
    """Adds a node's mask with each of the others.

    The lower node of a pair adds their mask, and the higher takes it away.
    """
    private = private_key(secret)
    for other, advert in others.adverts.items():
        add_mask(words, agreed(private, advert.mask_key, "mask"), subtract=other < node)


def split(secret: bytes, graph: SecAggGraph, node: int) -> dict[int, bytes]:
    """Splits a node's secret by Shamir's scheme, into a share for each neighbour."""
    holders = sorted(graph.neighbours(node))
    shares = shamirs.shares(int.from_bytes(secret), len(holders), _MODULUS, graph.threshold)
    return {holder: share.value.to_bytes(SECRET_SIZE) for holder, share in zip(holders, shares, strict=True)}


def share_hash(share: bytes) -> bytes:
    """A dealer's commitment to a share, by which a wrong one is told from the true one."""
    return hashlib.sha256(b"share" + share).digest()


def combine(shares: dict[int, bytes], graph: SecAggGraph, node: int) -> bytes:
    """Rebuilds a node's secret from a threshold of its neighbours' shares."""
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
