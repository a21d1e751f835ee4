"""What a round makes of the nodes' own notes."""

from fedledger.config import Terms
from fedledger.layout import Layout
from fedledger.notes import Moments, Notes
from fedledger.record import ONE, Reports


def size_weight(terms: Terms, notes: Notes | None) -> int:
    """From an eighth to all of the full weight, so that no site is left out for being small."""
    if (cap := terms.aggregation.examples_cap) is None:
        return ONE
    return max(ONE // 8, ONE * min((notes and notes.examples) or 0, cap) // cap)


def reports(terms: Terms, layout: Layout, notes: dict[int, Notes], counted: list[int]) -> Reports:
    """Features are pooled over the `counted` nodes. Under privacy or hiding, notes go nowhere."""
    if terms.guarded:
        return Reports()
    size = layout.features and layout.features.size
    parts = [it for node in counted if node in notes and (it := notes[node].features) and len(it.counts) == size]
    return Reports(
        holdout={node: own.holdout for node, own in sorted(notes.items()) if own.holdout is not None},
        features=Moments.pooled(parts) if parts else None,
    )
