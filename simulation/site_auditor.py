"""Under `run` one user is every party, so the site audits that the contract orders happen between rounds."""

import logging
from typing import TYPE_CHECKING, Protocol

from eth_account.signers.local import LocalAccount

from fedledger.auditor.site_audit.findings import SiteFindings
from fedledger.contracts.audit_orders import Ground, SiteVerdict
from fedledger.contracts.site_audits import open_order, order_audits, order_recent_audits, report_audits
from fedledger.crypto.seeds import derive
from fedledger.protocol.document import from_hex
from fedledger.storage.atomic import write_durably
from fedledger.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from fedledger.aggregator.round_loop import Aggregator

log = logging.getLogger(__name__)

FINDINGS_FOLDER = "site-audit-findings"


class SiteVisits(Protocol):
    """Carries out audits where the nodes' data can be read."""

    # How many audits it does at once. Drawn ones wait until there are that many.
    at_once: int
    # Whether a node may have run other code than the agreed one, as only the lab's do.
    nodes_may_cheat: bool

    def start(self, aggregator: "Aggregator", folder: RunDirectory, url: str) -> None:
        """Points it to the federation."""

    def examine(self, seeds: dict[int, int]) -> list[SiteFindings]:
        """Audits these nodes under their latest orders, each with the seed that draws its turns."""

    def stop(self) -> None:
        """Ends any processes of its own."""


class SiteAuditor:
    """Orders the audits that are due, has them done, and posts their verdicts."""

    def __init__(self, aggregator: "Aggregator", key: LocalAccount, visits: SiteVisits) -> None:
        self._aggregator = aggregator
        self._ledger = aggregator.ledger
        self._key = key
        self._visits = visits
        self._told: set[str] = set()
        self._waiting = {
            node.index
            for node in self._ledger.nodes
            if node.audits and key.address not in node.audits[-1].reports and open_order(self._ledger, node)
        }

    def between_rounds(self) -> None:
        """Does nothing while a round is open, since a verdict may change who takes part."""
        ledger = self._ledger
        if ledger.open_round or not ledger.tip:
            return
        self._waiting.update(order_recent_audits(ledger, self._key))
        grounds = {ledger.nodes[node].audits[-1].ground for node in self._waiting}
        if ledger.finished or grounds - {Ground.DRAWN} or len(self._waiting) >= self._visits.at_once:
            waited = self._waiting
            self._audit_waiting()
            if ledger.finished:
                # An order that was still waiting has held back its node's closing one.
                self._waiting.update(order_audits(ledger, self._key, sorted(waited)))
                self._audit_waiting()

    def _audit_waiting(self) -> None:
        ledger, nodes, self._waiting = self._ledger, sorted(self._waiting), set()
        if not nodes:
            return
        # The aggregator's secret seeds are fixed by the config's, so that a run repeats.
        secret = from_hex(self._aggregator.seeds(ledger.line[-1]).screens)
        seeds = {node: int.from_bytes(derive(secret, "site audit", node)[:8]) for node in nodes}
        findings = [self._as_posted(found) for found in self._visits.examine(seeds)]
        # Each line's SHA-256 goes on chain.
        path = self._aggregator.folder.private / FINDINGS_FOLDER / f"{ledger.block}.jsonl"
        write_durably(path, b"".join(found.encode() + b"\n" for found in findings))
        orders = {found.node: ledger.nodes[found.node].audits[-1] for found in findings}
        report_audits(ledger, self._key, {(found.node, orders[found.node].number): found.report for found in findings})
        for found in findings:
            self._tell(found, orders[found.node].ground)

    def _as_posted(self, found: SiteFindings) -> SiteFindings:
        """The user's own workers ran the agreed code, so a failed replay shows only a task that does not repeat."""
        if self._visits.nodes_may_cheat or found.verdict not in (SiteVerdict.FAILED, SiteVerdict.REFUSED):
            return found
        reason = f"{found.reason}. Either the data changed, or training depends on something beside the records"
        return found.model_copy(update={"verdict": SiteVerdict.INCONCLUSIVE, "reason": reason})

    def _tell(self, found: SiteFindings, ground: Ground) -> None:
        """Logs each audit that matters, and of routine ones that decide nothing only the first for each cause."""
        routine = not ground.for_cause and not found.verdict.accuses
        cause = found.turns[0].detail if found.turns else found.reason
        if routine and (found.verdict is SiteVerdict.PASSED or cause in self._told):
            log.debug("site audit of node %d, %s: %s", found.node, found.verdict, found.reason)
            return
        self._told.add(cause)
        log.info("site audit of node %d, %s: %s", found.node, found.verdict, found.reason)
