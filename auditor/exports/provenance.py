"""What an export says. Anyone can read its `chain` part from the chain again."""

from typing import Self

from fedledger.contracts.abi_types import Hashes
from fedledger.contracts.amendment_history import AdoptedAmendment, adopted_amendments
from fedledger.contracts.ledger import Ledger
from fedledger.privacy.accounting import MICRO
from fedledger.protocol.document import Document, Hash, to_hex
from fedledger.protocol.layout import Layout
from fedledger.protocol.round_record import UpdateStatus


class Contributor(Document):
    """A node, and the number of rounds that included its update."""

    node: int
    address: str
    rounds: int


class Contribution(Document):
    """One update of a site that was included, with the transaction that recorded it."""

    round: int
    commitment: Hash
    weight: int
    transaction: Hash


class OnChain(Document):
    """The facts about a model that the chain shows.

    `agreement` is the founding one, and `round` made the model.
    A site's own proof lists that site alone, with each of its `contributions`.
    """

    chain_id: int
    contract: str
    agreement: Hashes
    amendments: list[AdoptedAmendment] = []
    round: int
    rounds: int
    model_root: Hash
    epsilon: float | None
    contributors: list[Contributor]
    contributions: list[Contribution]

    @classmethod
    def of(cls, ledger: Ledger, number: int, site: str | None) -> Self:
        """Reads the facts about round `number`'s model. With a `site`'s address, it lists that site alone."""
        line = [round for round in ledger.line if round.number <= number]
        outcome = ledger.finalised(number).outcome
        assert outcome
        counts, own = [0] * len(ledger.nodes), []
        for round in line:
            for entry in round.entries:
                if entry.part is not UpdateStatus.INCLUDED:
                    continue
                counts[entry.node] += 1
                if ledger.nodes[entry.node].address == site:
                    root, sent = to_hex(round.commitments[entry.node]), round.finalised_in
                    own.append(Contribution(round=round.number, commitment=root, weight=entry.weight, transaction=sent))
        return cls(
            chain_id=ledger.federation.domain.chain_id,
            contract=ledger.federation.address,
            agreement=ledger.hashes,
            amendments=adopted_amendments(ledger, number),
            round=number,
            rounds=len(line),
            model_root=outcome.model_hash,
            epsilon=outcome.epsilon / MICRO if ledger.federation.terms.epsilon else None,
            contributors=[
                Contributor(node=node.index, address=node.address, rounds=count)
                for node, count in zip(ledger.nodes, counts, strict=True)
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
    """The predicate of an export's in-toto statement.

    `checks` are those that the signer's own audit passed, and `skipped` those that it could not run, with the reasons.
    A site's proof has neither.
    """

    chain: OnChain
    head: Hash
    privacy: str
    checks: list[str]
    skipped: dict[str, str] = {}
    layout: Layout
    signer: Signer
