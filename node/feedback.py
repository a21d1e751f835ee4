"""Tells a node's operator what became of its turns."""

import logging

from fedledger.absence import Reason, Turnout
from fedledger.contracts.attendance import public_reason, turnouts
from fedledger.contracts.folding import NodeTrail
from fedledger.contracts.trail import Trail
from fedledger.errors import Failure
from fedledger.rows import one_line
from fedledger.wire.client import AggregatorClient

log = logging.getLogger(__name__)


class Feedback:
    """Logs each finalised round that did not use this node's update, from the latest one at its start."""

    def __init__(self, trail: Trail) -> None:
        self._trail = trail
        self._told = max(0, trail.tip - 1)

    def catch_up(self, node: NodeTrail, client: AggregatorClient | None) -> None:
        """Logs the rounds that are new. The chain says what happened, and the aggregator why."""
        trail = self._trail
        new = [round for round in trail.rounds[self._told : trail.tip] if round.outcome and not round.void]
        self._told = trail.tip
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
