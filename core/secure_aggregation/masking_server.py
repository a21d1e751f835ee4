"""The aggregator's side of pairwise masking, and the transcript from which an auditor gets the same sum."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from fedledger.errors import Malformed
from fedledger.protocol.document import Document, Hash, from_hex, sha256, to_hex
from fedledger.protocol.layout import Array, Weights
from fedledger.secure_aggregation import masks
from fedledger.secure_aggregation.graph import SecAggGraph, TooFewNodes
from fedledger.secure_aggregation.masking_client import survivors_statement
from fedledger.secure_aggregation.masks import (
    SEALED_SIZE,
    SECRET_SIZE,
    EncryptedShares,
    KeyList,
    PublicKeys,
    ShareDelivery,
    SurvivorList,
    SurvivorSignatures,
    UnmaskShares,
)
from fedledger.secure_aggregation.stages import SecAggStage

log = logging.getLogger(__name__)

_NAME = "masking|transcript"

Exchange = Callable[[SecAggStage, dict[int, bytes]], dict[int, bytes]]
Reply = TypeVar("Reply", bound=Document)


class Transcript(Document):
    """The secrets that open a round's masked sum.

    `secrets` holds each survivor's own seed, and each dropout's mask key. It opens no single update.
    """

    group: KeyList
    secrets: dict[int, Hash]

    @classmethod
    def within(cls, findings: Weights) -> Self:
        """Reads it from a round's findings."""
        return cls.decode(findings[_NAME].tobytes() if _NAME in findings else b"")

    @property
    def findings(self) -> Weights:
        """Itself, as a round's findings store it."""
        return {_NAME: np.frombuffer(self.encode(), np.uint8)}

    def unmask(self, graph: SecAggGraph, hidden: dict[int, bytes], size: int) -> tuple[list[int], Array]:
        """Returns the survivors, and the sum of their updates."""
        self.group.check(graph)
        survivors = _survivors(self.group, hidden, size)
        graph.require_enough(survivors)
        words = np.zeros(size, "<u4")
        for node, advert in self.group.adverts.items():
            secret = from_hex(self.secrets.get(node, "00" * SECRET_SIZE))
            if node in survivors and sha256(secret) == advert.seed_hash:
                words += np.frombuffer(hidden[node], "<u4", offset=len(self.group.digest))
                masks.add_mask(words, secret, subtract=True)
            elif node not in survivors and masks.public_key(secret) == advert.mask_key:
                masks.add_pair_masks(words, node, secret, self.group.of(graph.neighbours(node).intersection(survivors)))
            else:
                raise Malformed(f"the shares do not give the secret that node {node} announced")
        return survivors, words.view("<i4")


@dataclass(frozen=True)
class Setup:
    """The nodes that mask with each other, and what each sent to each neighbour: sealed shares, and their hashes."""

    group: KeyList
    sent: dict[int, dict[int, str]]

    def is_share(self, dealer: int, holder: int, share: bytes, survived: bool) -> bool:
        """Whether this is the share that `dealer` gave `holder`: of its seed if it survived, else of its mask key."""
        hashes = from_hex(self.sent[dealer][holder])[SEALED_SIZE:]
        expected = hashes[:SECRET_SIZE] if survived else hashes[SECRET_SIZE:]
        return len(share) == SECRET_SIZE and masks.share_hash(share) == expected


def set_up(graph: SecAggGraph, exchange: Exchange) -> Setup:
    """Runs the stages before training."""
    replies = exchange(SecAggStage.ADVERTISE, dict.fromkeys(graph.members, b""))
    adverts = {node: advert for node, advert in _decoded(PublicKeys, replies).items() if advert.vouched(graph, node)}
    graph.require_enough(adverts)
    key_list = KeyList(adverts=adverts)
    shared = _decoded(EncryptedShares, exchange(SecAggStage.SHARE, dict.fromkeys(adverts, key_list.encode())))
    sent = {
        node: own.shares for node, own in shared.items() if own.shares.keys() == graph.neighbours(node) & adverts.keys()
    }
    graph.require_enough(sent)
    deliveries = {}
    for node in sent:
        dealers = graph.neighbours(node) & sent.keys()
        sealed = {dealer: to_hex(from_hex(sent[dealer][node])[:SEALED_SIZE]) for dealer in dealers}
        deliveries[node] = ShareDelivery(nodes=sorted(sent), shares=sealed).encode()
    exchange(SecAggStage.RECEIVE, deliveries)
    return Setup(key_list.of(sent), sent)


def recover(graph: SecAggGraph, setup: Setup, hidden: dict[int, bytes], size: int, exchange: Exchange) -> Transcript:
    """Runs the stages after the masked updates have come, and returns the secrets that open their sum."""
    survivors = _survivors(setup.group, hidden, size)
    graph.require_enough(survivors)
    statement = survivors_statement(setup.group, survivors)
    replies = exchange(SecAggStage.CONFIRM, dict.fromkeys(survivors, SurvivorList(nodes=survivors).encode()))
    signatures = {
        node: to_hex(reply) for node, reply in replies.items() if graph.signed(node, "survivors", statement, reply)
    }
    graph.require_enough(signatures)
    replies = exchange(
        SecAggStage.UNMASK, dict.fromkeys(signatures, SurvivorSignatures(signatures=signatures).encode())
    )
    released = _decoded(UnmaskShares, replies)
    secrets = {node: _secret(graph, setup, node, node in survivors, released) for node in setup.group.adverts}
    return Transcript(group=setup.group, secrets=secrets)


def _secret(graph: SecAggGraph, setup: Setup, node: int, survived: bool, released: dict[int, UnmaskShares]) -> str:
    """A node's seed, or a dropout's mask key. A node that is still there gives its own; else its neighbours do."""
    holders = graph.neighbours(node) & released.keys()
    held = {holder: from_hex(released[holder].shares.get(node, "")) for holder in holders}
    own = held.pop(node, b"")
    if len(own) == SECRET_SIZE and sha256(own) == setup.group.adverts[node].seed_hash:
        return to_hex(own)
    shares = {holder: share for holder, share in held.items() if setup.is_share(node, holder, share, survived)}
    wrong = sorted(held.keys() - shares.keys())
    if wrong:
        log.warning("round %d: nodes %s gave no true share of node %d's secret", graph.round, wrong, node)
    if len(shares) < graph.threshold:
        raise TooFewNodes(f"only {len(shares)} shares of node {node}'s secret came, and {graph.threshold} are needed")
    return to_hex(masks.combine(shares, graph, node))


def _survivors(group: KeyList, hidden: dict[int, bytes], size: int) -> list[int]:
    length = len(group.digest) + 4 * size
    return sorted(
        node
        for node in hidden.keys() & group.adverts
        if len(hidden[node]) == length and hidden[node].startswith(group.digest)
    )


def _decoded(kind: type[Reply], replies: dict[int, bytes]) -> dict[int, Reply]:
    """Decodes each node's reply. One that cannot be read counts as none."""
    read = {}
    for node, reply in replies.items():
        try:
            read[node] = kind.decode(reply)
        except Malformed as error:
            log.warning("the reply of node %d is ignored: %s", node, error)
    return read
