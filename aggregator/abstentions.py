"""Counts abstentions under central privacy, where the chain shows every answer as an update and pays it as one."""

from bisect import bisect_left
from collections.abc import Collection

import numpy as np

from fedledger.aggregator.view import History
from fedledger.protocol.agreement import Agreement
from fedledger.protocol.layout import Weights
from fedledger.protocol.round_record import Abstentions, Entry, UpdateStatus

_COUNTS = "abstentions|counts"


def count_abstentions(
    agreement: Agreement, history: History, round: int, entries: list[Entry], updated: Collection[int], state: Weights
) -> tuple[list[Abstentions], Weights]:
    """Each node that has abstained in a standing round up to this one, and the part of the next state that counts them.

    `updated` holds the nodes that sent an update. With penalties off nothing is counted, so nothing can be opened.
    """
    privacy = agreement.terms.privacy
    if not (agreement.mechanism and privacy and privacy.penalties):
        return [], {}
    counts: dict[int, int] = dict(state[_COUNTS].tolist()) if _COUNTS in state else {}
    paid = {entry.node for entry in entries if entry.part is UpdateStatus.INCLUDED}
    for node in paid.difference(updated):
        counts[node] = counts.get(node, 0) + 1
    rows = sorted(counts.items())
    found = [
        Abstentions(node=node, abstained=count, turns=bisect_left(history.turns(node), round) + int(node in paid))
        for node, count in rows
    ]
    return found, {_COUNTS: np.array(rows, np.int64)} if rows else {}
