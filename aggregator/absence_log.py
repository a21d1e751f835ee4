"""Tells the aggregator's operator which nodes did not shape the model, and why."""

import logging
from collections.abc import Iterable

from fedledger.aggregator.reasons import Reasons
from fedledger.contracts.attendance import public_reason
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.reporting.absence import Reason, Turnout, grouped, node_label

log = logging.getLogger(__name__)

_MOST_NODES = 10


class AbsenceLog:
    """Logs each reason the first time that it applies to a node, and sums them up on request."""

    def __init__(self, verified_store: VerifiedStore, reasons: Reasons) -> None:
        self._ledger = verified_store.ledger
        self._verified_store = verified_store
        self._reasons = reasons
        self._seen = self._ledger.tip
        self._logged: set[tuple[int, Turnout, str]] = set()

    def catch_up(self) -> None:
        """Logs what is new in the rounds that have been finalised since the last call."""
        ledger = self._ledger
        for round in ledger.rounds[self._seen : ledger.tip]:
            if round.outcome and not round.void:
                for index, reason in self._reasons.of_round(round).items():
                    self._log_once(round.number, index, reason)
        for node in ledger.nodes:
            if node.penalties and node.penalties[-1].round > self._seen:
                penalty = node.penalties[-1]
                label = self._label(node.index)
                log.warning("round %d: %s is suspended for %s", penalty.round, label, penalty.offence)
        self._seen = ledger.tip

    def unpublished(self, round: int, abstained: Iterable[int]) -> None:
        """Logs abstentions under central privacy, where the chain shows them as updates."""
        for node in sorted(abstained):
            self._log_once(round, node, public_reason(Turnout.ABSTAINED))

    def summary(self, after: int = 0) -> list[str]:
        """A line for each reason of each node in the rounds after `after`. It is not for the chain or for members."""
        absent = [(node.index, grouped(self._reasons.of_node(node, after))) for node in self._ledger.nodes]
        absent = [(index, absences) for index, absences in absent if absences]
        lines = [f"{self._label(index)}: {absence}" for index, absences in absent[:_MOST_NODES] for absence in absences]
        if len(absent) > _MOST_NODES:
            lines.append(f"and {len(absent) - _MOST_NODES} more nodes; `fedledger audit node` gives each one's reasons")
        return lines

    def _log_once(self, round: int, node: int, reason: Reason) -> None:
        key = node, reason.turnout, reason.source
        if key not in self._logged:
            self._logged.add(key)
            log.warning("round %d: %s: %s", round, self._label(node), reason)

    def _label(self, index: int) -> str:
        return node_label(index, self._verified_store.agreement.terms.site_name(index))
