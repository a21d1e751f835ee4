"""`audit watch`: replays each round as it is finalised, votes on its penalties, and disputes it if it is wrong."""

import logging
import time
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedledger.aggregator.accusing import withhold_pay
from fedledger.auditor.disputes import dispute, report_unavailable
from fedledger.auditor.holding import KeyHolder
from fedledger.auditor.queries import Queries
from fedledger.auditor.report.page import require_free, write_report
from fedledger.auditor.settling import settle
from fedledger.auditor.target import Target
from fedledger.auditor.verdict import Fault, Verdict, VerificationFailed
from fedledger.auditor.verifier import Verifier
from fedledger.config import Config
from fedledger.contracts import access
from fedledger.contracts.archive import Archive
from fedledger.contracts.federation import Reverted
from fedledger.contracts.folding import RoundTrail
from fedledger.contracts.trail import Trail
from fedledger.errors import BadInput, Corrupted, Denied, NotServed, Unreachable
from fedledger.hiding.stages import serve_question
from fedledger.progress import Progress
from fedledger.protocol import require_current
from fedledger.store import NotStored
from fedledger.wire.patience import Poller, patiently

log = logging.getLogger(__name__)

# The ways in which the aggregator's files fail to arrive. None of them shows whose doing that is.
_UNAVAILABLE = (NotServed, Denied, NotStored, Corrupted)


class _Page:
    """The report that `watch` keeps current. While all is well, it takes at most a twentieth of the time."""

    def __init__(self, path: Path, target: Target) -> None:
        require_free(path)
        self._path = path
        self._target = target
        self._shown: object = None
        self._next = 0.0

    def update(self, verdict: Verdict, trail: Trail) -> None:
        started, news = time.monotonic(), (verdict.last_round, verdict.fault, trail.block)
        if news != self._shown and (started >= self._next or verdict.fault or trail.finished):
            write_report(self._path, verdict, Queries(self._target, trail))
            self._shown, self._next = news, started + 20 * (time.monotonic() - started)


@dataclass(frozen=True)
class _Outage:
    """A round that could not be replayed since `since`, by this machine's clock. `vote_at` is in the chain's time."""

    round: int
    since: float
    patience: float
    vote_at: float


class Watcher:
    """One auditor's service.

    It disputes a round at once only for a fault in what the aggregator signed. If a round's files do not arrive, for
    whatever reason, it keeps asking for half of the time that was left to challenge it. It then votes to overturn the
    round, which costs the aggregator nothing but the round.
    """

    def __init__(self, target: Target, key: LocalAccount, config: Config, report: Path, progress: Progress) -> None:
        if not target.url:
            raise BadInput("watch follows a live federation; name its chain's URL, or use `audit settle` on a folder")
        self._target = target
        self._key = key
        self._config = config
        self._page = _Page(report, target)
        self._progress = progress
        self.trail = patiently(target.trail)
        require_current(self.trail.federation.protocol, "watching it")
        self.trail.require_auditor(key.address)
        self._verifier = Verifier(target, config, self.trail)
        self._url = self.trail.url
        self._outage: _Outage | None = None
        self._said: str | None = None

    def step(self) -> bool:
        """Replays and votes on whatever is new. Returns whether this auditor's work is done."""
        try:
            try:
                return self._catch_up()
            except _UNAVAILABLE as error:
                self._wait_for_files(str(error))
        except (Unreachable, Reverted) as error:
            # A revert means that another auditor acted first.
            self._say_waiting(str(error))
        return False

    def _catch_up(self) -> bool:
        trail, key = self.trail, self._key
        trail.refresh()
        if self._verifier.outdated() or trail.url != self._url:
            self._verifier, self._url = Verifier(self._target, self._config, trail), trail.url
        own = [round for round in trail.line if not access.is_after_their_time(trail, key.address, round)]
        replaced = key.address not in trail.auditors
        if replaced and not access.is_official(trail, key.address):
            return True
        last = own[-1].number if own else 0
        verdict = self._verifier.follow(self._progress, through=last)
        if verdict.fault and self._verifier.outdated():
            return False
        if verdict.fault and verdict.fault.unavailable:
            self._wait_for_files(str(verdict.fault))
            return False
        self._outage = None
        if verdict.fault:
            self._page.update(verdict, trail)
            self._object(verdict, verdict.fault)
            return False
        audit = self._verifier.audit
        if trail.finished and verdict.replayed(trail.tip) and not replaced:
            withhold_pay(audit.archive, key, audit.step)
        self._settle(verdict)
        _hold_the_key(self._target, audit.archive, key)
        if not replaced:
            self._page.update(verdict, trail)
        pending = trail.open_round is not None and access.judges(trail, key.address, trail.open_round)
        return (replaced and not pending) or (bool(trail.finished) and verdict.last_round == trail.tip)

    def _object(self, verdict: Verdict, fault: Fault) -> None:
        """Disputes a faulty round. A fault that no vote can undo ends the service."""
        trail = self.trail
        if not fault.of_a_round:
            raise VerificationFailed(verdict)
        if not trail.federation.read("challengeable", fault.round, block=trail.block):
            self._settle(verdict)
            raise VerificationFailed(verdict)
        if self._key.address not in trail.rounds[fault.round - 1].impeached_by:
            log.warning("%s", fault)
            log.warning("%s", dispute(self._verifier.audit.archive, self._key, fault.round))
        self._settle(verdict)

    def _settle(self, verdict: Verdict) -> None:
        for node, ballot in settle(self.trail, self._key, verdict).items():
            log.info("voted to %s on node %d", ballot, node)

    def _wait_for_files(self, cause: str) -> None:
        self._say_waiting(cause)
        round = self._first_unjudged()
        if round is None or self._key.address in round.unavailable_to:
            self._outage = None
            return
        federation = self.trail.federation
        now = federation.connection.now()
        if self._outage is None or self._outage.round != round.number:
            patience = (federation.read("challengeDeadline", round.number, block=self.trail.block) - now) / 2
            self._outage = _Outage(round.number, time.monotonic(), patience, now + patience)
        elif now >= self._outage.vote_at or time.monotonic() - self._outage.since >= self._outage.patience:
            log.warning("round %d: its files have not arrived in half of the time to challenge it", round.number)
            log.warning("%s", report_unavailable(self.trail, self._key, round.number))

    def _first_unjudged(self) -> RoundTrail | None:
        """The first round of this auditor's time that it has not replayed or approved, and can still object to."""
        trail, address = self.trail, self._key.address
        done = max(self._verifier.last_round, trail.approvals[address])
        waiting = [round for round in trail.line if round.number > done and access.judges(trail, address, round)]
        first = bisect_left(waiting, True, key=lambda round: bool(trail.federation.read("challengeable", round.number)))
        return waiting[first] if first < len(waiting) else None

    def _say_waiting(self, cause: str) -> None:
        if cause != self._said:
            self._said = cause
            log.warning("waiting: %s", cause)


def watch(target: Target, key: LocalAccount, config: Config, report: Path, progress: Progress) -> None:
    """Returns once the federation has finished, or this auditor is replaced, and it has judged its rounds."""
    watcher = Watcher(target, key, config, report, progress)
    poller = Poller(longest=min(15.0, max(0.1, config.terms.deadline_seconds / 60)))
    while not watcher.step():
        poller.wait(watcher.trail.changes)


def _hold_the_key(target: Target, archive: Archive, key: LocalAccount) -> None:
    trail, hiding = archive.trail, archive.agreement.terms.aggregation.hiding
    round = trail.open_round
    if hiding == "homomorphic" and round and key.address == round.auditors[0]:
        client = target.client(trail)
        assert client and target.holder_folder
        serve_question(client, round.number, KeyHolder(target.holder_folder, archive, key, round.number).respond)
