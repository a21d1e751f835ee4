"""The amendments that a federation has adopted, as reports and certificates give them. All of this is public."""

from bisect import bisect_left

from fedledger.contracts.ledger import Ledger
from fedledger.protocol.document import Document, Hash


class AdoptedAmendment(Document):
    """One amendment, the first round under it, and what was in force from then on. `config` is the terms' hash."""

    id: Hash
    from_round: int
    rounds: int
    nodes: int
    config: Hash
    code: Hash
    validation: Hash
    changed: list[str]

    def __str__(self) -> str:
        return f"from round {self.from_round}, {' and '.join(self.changed) or 'the same terms again'}"


def adopted_amendments(ledger: Ledger, through: int | None = None) -> list[AdoptedAmendment]:
    """The amendments that were adopted before a round, or all of them, in order."""
    count = None if through is None else ledger.amendments_before(through)
    history = []
    for number, amendment in enumerate(ledger.amendments[:count], 1):
        before, after = ledger.version(number - 1), ledger.version(number)
        differences = {
            "more rounds": amendment.is_extension,
            "new terms": before.config != after.config,
            "new code": before.code != after.code,
            "a new validation set": ledger.validation(number - 1) != ledger.validation(number),
        }
        adopted = AdoptedAmendment(
            id=amendment.id,
            from_round=1 + bisect_left(ledger.rounds, number, key=lambda round: round.amendment),
            rounds=amendment.changes.rounds,
            nodes=amendment.changes.nodes,
            config=after.config,
            code=after.code,
            validation=ledger.validation(number),
            changed=[name for name, differs in differences.items() if differs],
        )
        history.append(adopted)
    return history


def why_ended_early(ledger: Ledger) -> str | None:
    """Why a finished run has fewer rounds than were agreed, in words, or None if it has them all."""
    if not ledger.finished or ledger.federation.protocol == 1 or ledger.trained_rounds >= ledger.terms.rounds:
        return None
    extent = f"after {ledger.trained_rounds} of {ledger.terms.rounds} rounds"
    if ledger.stopped:
        return f"The owner stopped the run {extent}"
    return f"The run ended {extent}, as early stopping or a spent privacy budget allows"
