"""Does `run`'s site audits in processes of their own, so that a replay can disturb no node's training."""

import os
import time
from multiprocessing import connection
from multiprocessing.connection import Connection as Pipe
from typing import TYPE_CHECKING

import psutil

from fedledger.auditor.site_audit.findings import SiteFindings
from fedledger.config.schema import Config
from fedledger.contracts.audit_orders import SiteVerdict
from fedledger.contracts.connection import Connection
from fedledger.contracts.federation import Federation
from fedledger.contracts.ledger import Ledger
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import Failure
from fedledger.protocol.document import Document
from fedledger.simulation.backends.fork_server import ChildProcess, ForkServer
from fedledger.simulation.backends.process_pool import cards_for
from fedledger.site_audit.audit_folder import AuditFolder
from fedledger.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from fedledger.aggregator.round_loop import Aggregator

# Past this share of the machine's memory in use, no further process is started, and none is kept between rounds.
_MEMORY_PERCENT = 60
# An audit may take this many of a round's deadlines, and this many seconds more for its process to start.
_DEADLINES = 20
_START_SECONDS = 300


class _VisitRequest(Document):
    node: int
    seed: int


class ChildProcessVisits:
    """Audits in up to `workers` children of the fork server. One that dies or hangs leaves its audit inconclusive."""

    nodes_may_cheat = False

    def __init__(self, fork_server: ForkServer, config: Config, workers: int) -> None:
        self._fork_server = fork_server
        self._config = config
        self.at_once = workers
        self._idle: list[ChildProcess] = []
        self._busy: dict[ChildProcess, tuple[int, float]] = {}

    def start(self, aggregator: "Aggregator", folder: RunDirectory, url: str) -> None:
        """Notes where the federation is. No process starts before the first audit."""
        self._arguments = (str(self._config.path), str(folder.path), url)
        self._on_gpu = cards_for(self._config) > 0
        if self._on_gpu:
            self.at_once = 1

    def examine(self, seeds: dict[int, int]) -> list[SiteFindings]:
        """Audits these nodes, and returns their findings in order of node."""
        waiting, findings = list(seeds), []
        seconds = _DEADLINES * self._config.terms.deadline_seconds + _START_SECONDS
        while waiting or self._busy:
            while waiting and self._has_room():
                child = self._idle.pop() if self._idle else self._fork_server.fork(__name__, *self._arguments)
                node = waiting.pop(0)
                child.send(_VisitRequest(node=node, seed=seeds[node]).encode())
                self._busy[child] = (node, time.monotonic() + seconds)
            time_left = min(deadline for _, deadline in self._busy.values()) - time.monotonic()
            readable = connection.wait([child.pipe for child in self._busy], min(time_left, 3600))
            for child, (_, deadline) in list(self._busy.items()):
                if child.pipe in readable or time.monotonic() >= deadline:
                    findings.append(self._collect(child, answered=child.pipe in readable))
        if self._on_gpu or _short_of_memory():
            self.stop()
        return sorted(findings, key=lambda found: found.node)

    def stop(self) -> None:
        """Ends the processes."""
        for child in [*self._idle, *self._busy]:
            child.stop()
        self._idle, self._busy = [], {}

    def _has_room(self) -> bool:
        return bool(self._idle) or not self._busy or (len(self._busy) < self.at_once and not _short_of_memory())

    def _collect(self, child: ChildProcess, answered: bool) -> SiteFindings:
        node, _ = self._busy.pop(child)
        reason = "the audit took too long"
        if answered:
            try:
                found = SiteFindings.decode(child.pipe.recv_bytes())
            except (EOFError, OSError):
                reason = "the audit's process ended; if memory is short, lower --workers"
            else:
                self._idle.append(child)
                return found
        child.stop()
        return _undone(node, reason)


def main(pipe: Pipe, config: str, folder: str, url: str) -> None:
    """Audits the nodes that the pipe names. It loads the task as a worker does, so that its arithmetic is theirs."""
    from fedledger.auditor.site_audit.examination import AuditScope, SiteExaminer
    from fedledger.auditor.site_audit.replay import AuditedSite, ReplayTools
    from fedledger.training.task import Task

    os.environ["FEDLEDGER_WORKER"] = "0"
    loaded, run = Config.load(config), RunDirectory(folder)
    ledger = Ledger(Federation(Connection.to(url), run.deployment().address))
    examiner = None
    while True:
        request = _VisitRequest.decode(pipe.recv_bytes())
        node, scope = request.node, AuditScope(loaded.terms.site_audits.turns, request.seed)
        try:
            ledger.refresh()
            examiner = examiner or SiteExaminer(ReplayTools(Task(loaded), VerifiedStore(ledger, run.store)))
            site = AuditedSite(node, loaded.data_of(node), AuditFolder(run.private, ledger.federation.domain, node))
            findings = examiner.examine(site, ledger.nodes[node].audits[-1], scope).findings
        except (Failure, OSError) as error:
            # Under `run` every record is the user's own, so the cause may be given in full.
            findings = _undone(node, f"the audit could not be done: {error}")
        pipe.send_bytes(findings.encode())


def _undone(node: int, reason: str) -> SiteFindings:
    return SiteFindings(node=node, verdict=SiteVerdict.INCONCLUSIVE, reason=reason)


def _short_of_memory() -> bool:
    return bool(psutil.virtual_memory().percent >= _MEMORY_PERCENT)
