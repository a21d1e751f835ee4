"""The aggregator's side of pairwise masking, and the transcript from which an auditor gets the same sum."""

from collections.abc import Callable
from contextlib import suppress
from typing import Self

import numpy as np

from fedledger.document import Document, Hash, from_hex, sha256, to_hex
from fedledger.errors import Malformed
from fedledger.hiding import masks
from fedledger.hiding.circle import Circle, TooFew
from fedledger.hiding.masker import survivors_statement
from fedledger.hiding.masks import SECRET_SIZE, Advert, Parcels, Roster
from fedledger.hiding.stages import Stage
from fedledger.layout import Array, Weights

_NAME = "masking|transcript"

Exchange = Callable[[Stage, dict[int, bytes]], dict[int, bytes]]


class Transcript(Document):
    """`secrets` holds each survivor's own seed, and each dropout's mask key. It opens no single update."""

    group: Roster
    secrets: dict[int, Hash]

    @classmethod
    def within(cls, findings: Weights) -> Self:
        return cls.decode(findings[_NAME].tobytes() if _NAME in findings else b"")

    @property
    def findings(self) -> Weights:
        return {_NAME: np.frombuffer(self.encode(), np.uint8)}

    def unmask(self, circle: Circle, hidden: dict[int, bytes], size: int) -> tuple[list[int], Array]:
        """The survivors, and the sum of their updates."""
        self.group.check(circle)
        circle.require_enough(survivors := _survivors(self.group, hidden, size))
        words = np.zeros(size, "<u4")
        for node, advert in self.group.adverts.items():
            secret = from_hex(self.secrets.get(node, "00" * SECRET_SIZE))
            if node in survivors and sha256(secret) == advert.seed_hash:
                words += np.frombuffer(hidden[node], "<u4", offset=len(self.group.digest))
                masks.add_mask(words, secret, subtract=True)
            elif node not in survivors and masks.public_key(secret) == advert.mask_key:
                masks.add_pair_masks(
                    words, node, secret, self.group.of(circle.neighbours(node).intersection(survivors))
                )
            else:
                raise Malformed(f"the shares do not give the secret that node {node} announced")
        return survivors, words.view("<i4")


def set_up(circle: Circle, exchange: Exchange) -> Roster:
    """The stages before training. Gives the nodes that mask with each other."""
    adverts: dict[int, Advert] = {}
    for node, reply in exchange(Stage.ADVERTISE, dict.fromkeys(circle.members, b"")).items():
        with suppress(Malformed):
            adverts |= {node: advert} if (advert := Advert.decode(reply)).vouched(circle, node) else {}
    circle.require_enough(adverts)
    roster = Roster(adverts=adverts)
    sent = _parcels(exchange(Stage.SHARE, dict.fromkeys(adverts, roster.encode())))
    sent = {node: own for node, own in sent.items() if own.keys() == circle.neighbours(node) & adverts.keys()}
    circle.require_enough(sent)
    deliveries = {
        node: Parcels(nodes=sorted(sent), parcels={it: sent[it][node] for it in circle.neighbours(node) & sent.keys()})
        for node in sent
    }
    exchange(Stage.RECEIVE, {node: delivery.encode() for node, delivery in deliveries.items()})
    return roster.of(sent)


def recover(circle: Circle, group: Roster, hidden: dict[int, bytes], size: int, exchange: Exchange) -> Transcript:
    """The stages after the masked updates have come."""
    circle.require_enough(survivors := _survivors(group, hidden, size))
    statement = survivors_statement(group, survivors)
    replies = exchange(Stage.CONFIRM, dict.fromkeys(survivors, Parcels(nodes=survivors).encode()))
    signatures = {node: to_hex(it) for node, it in replies.items() if circle.signed(node, "survivors", statement, it)}
    circle.require_enough(signatures)
    released = _parcels(exchange(Stage.UNMASK, dict.fromkeys(signatures, Parcels(parcels=signatures).encode())))
    secrets = {node: _secret(circle, node, advert, released) for node, advert in group.adverts.items()}
    return Transcript(group=group, secrets=secrets)


def _secret(circle: Circle, node: int, advert: Advert, released: dict[int, dict[int, str]]) -> str:
    """A node that is still there gives its own seed. Any other secret comes from the neighbours' shares."""
    held = {it: from_hex(released[it].get(node, "")) for it in circle.neighbours(node) & released.keys()}
    shares = {holder: share for holder, share in held.items() if len(share) == SECRET_SIZE}
    if (own := shares.pop(node, None)) and sha256(own) == advert.seed_hash:
        return to_hex(own)
    if len(shares) < circle.threshold:
        raise TooFew(f"only {len(shares)} shares of node {node}'s secret came, and {circle.threshold} are needed")
    return to_hex(masks.combine(shares, circle, node))


def _survivors(group: Roster, hidden: dict[int, bytes], size: int) -> list[int]:
    length = len(group.digest) + 4 * size
    return sorted(
        it for it in hidden.keys() & group.adverts if len(hidden[it]) == length and hidden[it].startswith(group.digest)
    )


def _parcels(replies: dict[int, bytes]) -> dict[int, dict[int, str]]:
    """A reply that cannot be read counts as none."""
    read = {}
    for node, reply in replies.items():
        with suppress(Malformed):
            read[node] = Parcels.decode(reply).parcels
    return read
