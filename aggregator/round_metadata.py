"""What a round makes of the nodes' own notes."""

from fedledger.config.schema import Terms
from fedledger.protocol.agreement import Agreement
from fedledger.protocol.baffle import review_of
from fedledger.protocol.node_metadata import Moments, NodeMetadata
from fedledger.protocol.round_record import ONE, RoundMetadata


def size_weight(terms: Terms, notes: NodeMetadata | None) -> int:
    """Returns a node's weight for its number of examples.

    From an eighth to all of the full weight, so that no site is left out for being small.
    """
    cap = terms.aggregation.examples_cap
    if cap is None:
        return ONE
    examples = notes.examples if notes else None
    return max(ONE // 8, ONE * min(examples or 0, cap) // cap)


def reports(agreement: Agreement, notes: dict[int, NodeMetadata], counted: list[int], selected: int) -> RoundMetadata:
    """Pools the nodes' metadata for the round's record.

    Features are pooled over the `counted` nodes. Under privacy or hiding, notes go nowhere.
    """
    terms, layout = agreement.terms, agreement.layout
    if terms.forbids_side_information:
        return RoundMetadata()
    size = layout.features and layout.features.size
    described = [notes[node].features for node in counted if node in notes]
    parts = [moments for moments in described if moments and len(moments.counts) == size]
    review = review_of(terms)
    votes = {node: own.vote.poisoned for node, own in sorted(notes.items()) if own.vote and review}
    return RoundMetadata(
        votes=votes,
        # A round that counts no update is skipped, and the contract holds a skipped round to the same model.
        rejected=bool(review and counted and sum(votes.values()) >= review.quorum * selected),
        holdout={node: own.holdout for node, own in sorted(notes.items()) if own.holdout is not None},
        features=Moments.pooled(parts) if parts else None,
    )
