"""What an export says. Anyone can read its `chain` part from the chain again."""

from typing import Self

from fedledger.accounting import MICRO
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Hashes
from fedledger.document import Document, Hash, to_hex
from fedledger.layout import Layout
from fedledger.record import Part


class Contributor(Document):
    node: int
    address: str
    rounds: int


class Contribution(Document):
    round: int
    commitment: Hash
    weight: int
    transaction: Hash


class OnChain(Document):
    """`round` made the model. A site's own proof lists that site alone, with each of its `contributions`."""

    chain_id: int
    contract: str
    agreement: Hashes
    round: int
    rounds: int
    model_root: Hash
    epsilon: float | None
    contributors: list[Contributor]
    contributions: list[Contribution]

    @classmethod
    def of(cls, trail: Trail, number: int, site: str | None) -> Self:
        line, outcome = [it for it in trail.line if it.number <= number], trail.finalised(number).outcome
        assert outcome
        counts, own = [0] * len(trail.nodes), []
        for round in line:
            for entry in (it for it in round.entries if it.part is Part.INCLUDED):
                counts[entry.node] += 1
                if trail.nodes[entry.node].address == site:
                    root, sent = to_hex(round.commitments[entry.node]), round.finalised_in
                    own.append(Contribution(round=round.number, commitment=root, weight=entry.weight, transaction=sent))
        return cls(
            chain_id=trail.federation.domain.chain_id,
            contract=trail.federation.address,
            agreement=trail.hashes,
            round=number,
            rounds=len(line),
            model_root=outcome.model_hash,
            epsilon=outcome.epsilon / MICRO if trail.federation.terms.epsilon else None,
            contributors=[
                Contributor(node=node.index, address=node.address, rounds=count)
                for node, count in zip(trail.nodes, counts, strict=True)
                if count and site in (None, node.address)
            ],
            contributions=own,
        )


class Signer(Document):
    """The envelope's Ed25519 key, and the signature by which an Ethereum account vouches for it."""

    address: str
    public_key: Hash
    binding: str


class Provenance(Document):
    """`checks` are those that the signer's own audit passed, and `skipped` those that it could not run, with
    the reasons. A site's proof has neither."""

    chain: OnChain
    head: Hash
    privacy: str
    checks: list[str]
    skipped: dict[str, str] = {}
    layout: Layout
    signer: Signer
