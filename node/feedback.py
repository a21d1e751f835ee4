"""Tells a node's operator what became of its turns."""

import logging

from fedledger.contracts.attendance import public_reason, turnouts
from fedledger.contracts.indexer import NodeState
from fedledger.contracts.ledger import Ledger
from fedledger.errors import Failure
from fedledger.reporting.absence import Reason, Turnout
from fedledger.reporting.rows import one_line
from fedledger.transport.http_client import AggregatorClient

log = logging.getLogger(__name__)


class Feedback:
    """Logs each finalised round that did not use this node's update, from the latest one at its start."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._told = max(0, ledger.tip - 1)

    def catch_up(self, node: NodeState, client: AggregatorClient | None) -> None:
        """Logs the rounds that are new. The chain says what happened, and the aggregator why."""
        ledger = self._ledger
        new = [round for round in ledger.rounds[self._told : ledger.tip] if round.outcome and not round.void]
        self._told = ledger.tip
        for round in new:
            turnout = turnouts(round).get(node.index, Turnout.INCLUDED)
            # The node has logged an abstention itself, with more detail.
            if turnout not in (Turnout.INCLUDED, Turnout.ABSTAINED):
                reason = _ask(client, round.number) if client and turnout is not Turnout.MISSING else None
                words = one_line(str(reason or public_reason(turnout)))
                log.warning("round %d: this node did not count: %s", round.number, words)


def _ask(client: AggregatorClient, round: int) -> Reason | None:
    try:
        return client.own_reasons(after=round - 1).get(round)
    except Failure as error:
        log.info("round %d: the aggregator did not say why: %s", round, error)
        return None
