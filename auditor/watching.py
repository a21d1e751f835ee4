"""`audit watch`: replays each round as it is finalised, votes on its penalties, and disputes it if it is wrong."""

import logging
import time
from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedledger.auditor.disputes import dispute
from fedledger.auditor.holding import KeyHolder
from fedledger.auditor.queries import Queries
from fedledger.auditor.report.page import require_free, write_report
from fedledger.auditor.settling import settle
from fedledger.auditor.target import Target
from fedledger.auditor.verdict import Verdict, VerificationFailed
from fedledger.auditor.verifier import Verifier
from fedledger.config import Config
from fedledger.contracts.archive import Archive
from fedledger.contracts.federation import Reverted
from fedledger.contracts.trail import Trail
from fedledger.errors import BadInput, Unreachable
from fedledger.hiding.stages import serve_question
from fedledger.progress import Progress

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class _Page:
    """While all is well it takes at most a twentieth of the time, however long the trail grows."""

    def __init__(self, path: Path, target: Target) -> None:
        require_free(path)
        self._path = path
        self._target = target
        self._shown: object = None
        self._next = 0.0

    def update(self, verdict: Verdict, trail: Trail) -> None:
        started, news = time.monotonic(), (verdict.last_round, verdict.fault, trail.block)
        if news != self._shown and (started >= self._next or verdict.fault or trail.finished):
            write_report(self._path, self._target, verdict, Queries(self._target, trail))
            self._shown, self._next = news, started + 20 * (time.monotonic() - started)


def watch(target: Target, key: LocalAccount, config: Config, report: Path, progress: Progress) -> None:
    """Returns once the federation has finished, and every round that stands is approved."""
    if not target.url:
        raise BadInput("watch follows a live federation; name its chain's URL, or use `audit settle` on a folder")
    verifier, said, page = None, None, _Page(report, target)
    while True:
        try:
            if verifier is None or verifier.outdated():
                verifier = Verifier(target, config)
            verdict, trail = verifier.follow(progress), verifier.audit.trail
            if verdict.fault and verifier.outdated():
                verifier = None
                continue
            page.update(verdict, trail)
            if verdict.fault and not verdict.fault.of_a_round:
                raise VerificationFailed(verdict)
            if verdict.fault and key.address not in trail.rounds[verdict.fault.round - 1].impeached_by:
                log.warning("%s", verdict.fault)
                log.warning("%s", dispute(verifier.audit.archive, key, verdict.fault.round))
                continue
            for node, ballot in settle(trail, key, verdict).items():
                log.info("voted to %s on node %d", ballot, node)
            _hold_the_key(target, verifier.audit.archive, key)
            if trail.finished and verdict.last_round == trail.tip and not verdict.fault:
                return page.update(verdict, trail)
        except (Unreachable, Reverted) as error:
            # A revert means that another auditor acted first.
            if str(error) != said:
                log.warning("waiting: %s", said := str(error))
        time.sleep(POLL_SECONDS)


def _hold_the_key(target: Target, archive: Archive, key: LocalAccount) -> None:
    trail, hiding = archive.trail, archive.agreement.terms.aggregation.hiding
    if hiding == "homomorphic" and key.address == trail.auditors[0] and (round := trail.open_round):
        client = target.client(trail)
        assert client and target.holder_folder
        serve_question(client, round.number, KeyHolder(target.holder_folder, archive, key, round.number).respond)
