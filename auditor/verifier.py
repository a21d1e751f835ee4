"""Verification: a list of named checks, on the chain, the store and the auditor's own task and secrets."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eth_account.signers.local import LocalAccount
from web3.exceptions import BlockNotFound

from fedledger.auditor import run_checks
from fedledger.auditor.audit import Audit, Replay, Skipped, require
from fedledger.auditor.round_checks import EACH_ROUND
from fedledger.auditor.target import Target
from fedledger.auditor.verdict import Fault, Verdict, VerificationFailed
from fedledger.config import Config
from fedledger.contracts.embedded.chain import EmbeddedChain
from fedledger.contracts.embedded.journal import BrokenJournal
from fedledger.contracts.trail import Trail
from fedledger.document import from_hex
from fedledger.errors import BadInput, Failure, TaskFault
from fedledger.progress import Progress, silent
from fedledger.wire.client import Denied, Unreachable


def verify(
    run: Path | str,
    *,
    address: str | None = None,
    key: LocalAccount | None = None,
    folder: Path | str | None = None,
    config: Path | str | None = None,
    head: str | None = None,
    progress: Progress = silent,
) -> Verdict:
    """Replays a run's folder, or the federation at `address` on the chain whose URL `run` is.

    Raises `VerificationFailed` if a check fails. The verdict lists any check that the caller had to skip.
    """
    verdict = examine(Target.named(run, address, key, folder), config, head, progress)
    if verdict.fault:
        raise VerificationFailed(verdict)
    return verdict


def examine(target: Target, config: Path | str | None, head: str | None, progress: Progress) -> Verdict:
    if head and not re.fullmatch(r"(0x)?[0-9a-fA-F]{64}", head):
        raise BadInput(f"{head} is not a block hash; --head takes 0x and 64 hexadecimal digits")
    if config is None and target.folder and (kept := target.folder.config_path()) and kept.is_file():
        config = kept
    verifier = _Verifier(target, Config.load(config) if config else None)
    with suppress(_Stopped):
        verifier.run(head, progress)
    return Verdict(
        rounds=verifier.rounds,
        passed=[name for name in verifier.passed if name not in verifier.skipped],
        skipped=verifier.skipped,
        fault=verifier.fault,
        head=verifier.head,
        head_given=head is not None,
    )


class _Stopped(Exception):
    pass


class _Verifier:
    def __init__(self, target: Target, config: Config | None) -> None:
        self._target = target
        self._config = config
        self.rounds = 0
        self.passed: dict[str, None] = {}
        self.skipped: dict[str, str] = {}
        self.fault: Fault | None = None
        self.head: str | None = None

    def run(self, head: str | None, progress: Progress) -> None:
        audit = self._open()
        trail, folder = audit.trail, self._target.folder
        self.head = trail.federation.connection.head()
        if heads := [it for it in (head, folder and folder.deployment().head) if it]:
            with self._check("head", len(trail.rounds)):
                for remembered in heads:
                    require(_on_chain(trail, remembered), f"the chain no longer holds block {remembered}")
        for check in run_checks.BEFORE_ROUNDS:
            with self._check(check, 0):
                check(audit)
        for round in trail.rounds[: trail.finalised]:
            assert round.outcome
            replay = Replay(audit, round, round.outcome)
            for round_check in EACH_ROUND:
                with self._check(round_check, round.number):
                    round_check(replay)
            self.rounds = round.number
            progress("Auditing", round.number, trail.finalised)
        with self._check(run_checks.inventory, trail.finalised):
            run_checks.inventory(audit)
        if folder:
            with self._check(run_checks.latest_model, trail.finalised):
                run_checks.latest_model(audit)

    def _open(self) -> Audit:
        target, folder = self._target, self._target.folder
        if folder is None:
            trail = target.trail()
            source = target.source(trail) if target.reads_updates(trail) else None
            names = set(source.names()) if source else None
            trail.refresh()
            return Audit(target, trail, self._config, names, None)
        names, model = (set(folder.store.names()), folder.model.read_bytes() if folder.model.is_file() else None)
        if target.url:
            return Audit(target, target.trail(), self._config, names, model)
        with self._check("journal", 0):
            trail = target.trail(EmbeddedChain.replay(folder.chain))
        return Audit(target, trail, self._config, names, model)

    @contextmanager
    def _check(self, check: str | Callable[..., None], round: int) -> Iterator[None]:
        name = check if isinstance(check, str) else check.__name__.replace("_", "-")
        try:
            yield
        except Skipped as reason:
            self.skipped.setdefault(name, str(reason))
        except (Unreachable, Denied, TaskFault):
            # These say nothing about the run: the audit itself could not go on.
            raise
        except Failure as error:
            self.passed.pop(name, None)
            self.fault = Fault(round=self._round_of(error, round), check=name, cause=str(error))
            raise _Stopped from None
        else:
            self.passed[name] = None

    def _round_of(self, error: Failure, current: int) -> int:
        if isinstance(error, BrokenJournal) and error.block and self._target.folder:
            with suppress(BadInput):
                intact = self._target.trail(EmbeddedChain.replay(self._target.folder.chain, before=error.block))
                return intact.finalised + (not intact.finished)
        return error.round if isinstance(error, run_checks.StrayFile) else current


def _on_chain(trail: Trail, head: str) -> bool:
    eth = trail.federation.connection.web3.eth
    try:
        # A node also serves blocks that a reorganisation left behind, so the hash is looked up again by number.
        return bytes(eth.get_block(eth.get_block("0x" + head.removeprefix("0x"))["number"])["hash"]) == from_hex(head)  # type: ignore[arg-type]
    except BlockNotFound:
        return False
