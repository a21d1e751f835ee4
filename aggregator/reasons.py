"""Why nodes did not shape a round's model: from the chain and, for those who may read them, the round's files."""

import logging
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from fedledger.contracts.attendance import inactive_in, public_reason, turnouts
from fedledger.contracts.indexer import NodeState, RoundState
from fedledger.contracts.ledger import Ledger
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import Failure
from fedledger.protocol.agreement import Agreement
from fedledger.protocol.versions import PROTOCOL
from fedledger.reporting.absence import Reason, Turnout
from fedledger.storage.store import NotStored

if TYPE_CHECKING:
    from fedledger.aggregator.defence import Defence

log = logging.getLogger(__name__)


class Reasons:
    """Gives the reasons for finalised rounds.

    Without `verified_store`, or where `may_read` says no, it gives only the public ones.
    """

    def __init__(
        self,
        ledger: Ledger,
        verified_store: VerifiedStore | None,
        may_read: Callable[[RoundState], bool] = lambda _: True,
    ) -> None:
        self._ledger = ledger
        self._verified_store = verified_store
        self._may_read = may_read
        # A reorganisation may give a number to another round, so the transaction is part of the key.
        self._cached = cache(self._work_out)
        self._warned = False

    def of_round(self, round: RoundState) -> dict[int, Reason]:
        """The reason of each node that the round selected and did not include."""
        try:
            return self._cached(round.number, round.finalised_in)
        except Failure as error:
            level = logging.DEBUG if self._warned else logging.WARNING
            log.log(level, "round %d: only the chain's part of the reasons is known: %s", round.number, error)
            self._warned = True
            return _public(round)

    def of_node(self, node: NodeState, after: int = 0) -> dict[int, Reason]:
        """By round, why a node did not shape each standing round after `after`. Not being drawn needs no reason."""
        line = self._ledger.line
        found: dict[int, Reason] = {}
        for stretch, turnout in inactive_in(node, line):
            found |= {round.number: public_reason(turnout) for round in line[stretch] if round.number > after}
        for number in node.selections:
            round = self._ledger.rounds[number - 1]
            if number > after and round.outcome and not round.void:
                reason = self.of_round(round).get(node.index)
                if reason:
                    found[number] = reason
        return found

    def _work_out(self, number: int, _transaction: str) -> dict[int, Reason]:
        round = self._ledger.rounds[number - 1]
        found = _public(round)
        absent = {node: reason.turnout for node, reason in found.items()}
        if not absent or self._verified_store is None or round.void or not self._may_read(round):
            return found
        # A round in which every update was left out is skipped, and the chain then calls them all unused.
        weightless = [node for node, turnout in absent.items() if turnout in (Turnout.LEFT_OUT, Turnout.UNUSED)]
        if weightless:
            found |= self._left_out(self._verified_store, round, {node: absent[node] for node in weightless})
        for node in absent:
            if absent[node] is Turnout.ABSTAINED:
                found[node] = self._abstained(self._verified_store, number, node)
        return found

    def _abstained(self, verified_store: VerifiedStore, round: int, node: int) -> Reason:
        try:
            cause = verified_store.submission(round, node).cause
        except NotStored as error:
            log.debug("an abstention's cause is gone, as after pruning: %s", error)
            cause = None
        return Reason.of_cause(cause) if cause else public_reason(Turnout.ABSTAINED)

    def _left_out(
        self, verified_store: VerifiedStore, round: RoundState, nodes: dict[int, Turnout]
    ) -> dict[int, Reason]:
        agreement = verified_store.agreement_at(round.number)
        terms, protocol = agreement.terms, self._ledger.federation.protocol
        if not terms.capabilities.weighs_updates:
            return {}
        excluded = [node for node, turnout in nodes.items() if turnout is Turnout.LEFT_OUT]
        if protocol != PROTOCOL:
            text = f"The rule or a screen of protocol version {protocol} gave it too little weight to count."
            return dict.fromkeys(excluded, Reason(turnout=Turnout.LEFT_OUT, text=text))
        found = dict.fromkeys(excluded, _by_rule(terms.aggregation.rule.use if terms.aggregation.rule else "default"))
        screens = _defence_of(agreement).screens
        measurements = verified_store.private_record(round.number).measurements if screens else {}
        # In reverse, so that the first screen to object is the one that is named.
        for name in reversed([name for name in screens if name in measurements]):
            for node, text in screens[name].reasons(measurements[name], agreement.policy).items():
                if node in nodes:
                    found[node] = Reason(turnout=Turnout.LEFT_OUT, source=f"the {name} screen", text=text)
        return found


def _defence_of(agreement: Agreement) -> "Defence":
    # Imported here, since the rules load a compiler that most queries do not need.
    from fedledger.aggregator.defence import Defence

    return Defence.of(agreement.terms, None)


def _public(round: RoundState) -> dict[int, Reason]:
    return {
        node: public_reason(turnout) for node, turnout in turnouts(round).items() if turnout is not Turnout.INCLUDED
    }


def _by_rule(name: str) -> Reason:
    text = (
        "No screen objected, but the rule gave its update no weight, or under a tenth of the median. If that happens "
        "often, check how the site's data differs from the others', or agree on another aggregation.rule."
    )
    return Reason(turnout=Turnout.LEFT_OUT, source=f"the {name} rule", text=text)
