"""Runs a federation from its config to its audit, or resumes it."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from eth_utils.address import to_checksum_address

from fedledger.aggregator.defence import Defence
from fedledger.aggregator.tensorboard import Scalars
from fedledger.auditor.disputes import dispute
from fedledger.auditor.queries import Queries, screen_rows
from fedledger.auditor.settling import settle
from fedledger.auditor.target import Target
from fedledger.auditor.verdict import Verdict, VerificationFailed
from fedledger.auditor.verifier import examine
from fedledger.config import Config, Terms
from fedledger.contracts.connection import Connection
from fedledger.contracts.embedded.chain import EmbeddedChain
from fedledger.contracts.embedded.rpc import Rpc
from fedledger.contracts.federation import Federation
from fedledger.contracts.folding import RoundTrail
from fedledger.contracts.trail import Trail
from fedledger.errors import BadInput, Failure
from fedledger.folder import Deployment, Folder
from fedledger.lab.federation.cluster import Cluster
from fedledger.lab.federation.courier import Courier
from fedledger.lab.federation.keyring import Keyring, account
from fedledger.lab.federation.workers import Workers
from fedledger.progress import Progress, silent
from fedledger.rows import Row
from fedledger.seeds import Secrets
from fedledger.wire.server import Listener, serve

if TYPE_CHECKING:
    from fedledger.aggregator.loop import Aggregator

log = logging.getLogger(__name__)


class Host(Protocol):
    """Whatever gives the nodes their turns."""

    def brief(self, aggregator: "Aggregator", folder: Folder, url: str) -> None: ...

    def gather(self, round: RoundTrail) -> None: ...

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Run:
    """`rounds` and `nodes` are the rows of `audit rounds` and `audit nodes`. `caveats` holds each screen that
    could not judge the last round in full, with the reason."""

    folder: Path
    terms: Terms
    rounds: list[Row]
    nodes: list[Row]
    caveats: dict[str, str]
    verdict: Verdict


class Outlets(NamedTuple):
    store: str | None = None
    scalars: Scalars | None = None
    report: bool = False


def run_federation(
    config: Path | str,
    out: Path | str,
    *,
    workers: int | None = None,
    ray: str | None = None,
    gpu_share: float = 0,
    store: str | None = None,
    tensorboard: Path | str | None = None,
    progress: Progress = silent,
) -> Run:
    """Trains, penalises and audits in `out`. The same call resumes a run that was stopped.

    The keywords are the options of `fedledger run`.
    Raises `BadInput` before anything is written, and `VerificationFailed` if the audit fails.
    """
    loaded, folder = Config.load(config), Folder(out)
    if workers is not None and workers < 1:
        raise BadInput(f"workers: {workers} is not allowed; use 1 or more")
    Defence.of(loaded.terms, loaded.path.parent)
    folder.check_store(store)
    outlets = Outlets(store, Scalars(Path(tensorboard)) if tensorboard else None, report=True)
    if ray:
        from fedledger.lab.federation.on_ray import RayHost

        with (cluster := Cluster(ray, gpu_share)).joined() as module:
            return run_on(RayHost(loaded, cluster, module), loaded, folder, progress, outlets=outlets)
    with Workers(loaded, min(workers or cores(), loaded.terms.round_size)) as pool:
        return run_on(pool, loaded, folder, progress, outlets=outlets)


def run_on(
    host: Host,
    config: Config,
    folder: Folder,
    progress: Progress,
    corrupt: "Callable[[Aggregator], None] | None" = None,
    outlets: Outlets = Outlets(),  # noqa: B008
) -> Run:
    """`corrupt` is for experiments: it gets the aggregator before the first round, to make a cheat of it."""
    # Imported here, so that the workers load torch meanwhile.
    from fedledger.aggregator.founding import Founding
    from fedledger.aggregator.loop import Aggregator
    from fedledger.learning.task import Task

    terms, task = config.terms, Task(config)
    founding = None if folder.deployed else Founding(task, auditors_close_windows=True)
    with folder.claim():
        if founding:
            folder.keep_store_url(outlets.store)
            Keyring.create(folder, terms.nodes)
        keys = Keyring.of(folder)
        owner, aggregator_key, auditor = account(keys.owner), account(keys.aggregator), account(keys.auditor)
        if founding:
            EmbeddedChain.create(folder.chain, [key.address for key in (owner, aggregator_key, auditor)])
        with EmbeddedChain.open(folder.chain) as chain, serve((rpc := Rpc(chain)).app(), Listener()) as url:
            connection = Connection(rpc)
            if founding:
                secrets = Secrets.generate(repeatable=None if terms.privacy else terms.seed)
                founding.deploy(connection, folder, owner, aggregator_key.address, [auditor.address], secrets)
            federation = Federation(connection, folder.deployment().address)
            log.info("chain at %s, contract %s", url, federation.address)
            aggregator = Aggregator(task, trail := Trail(federation), folder, aggregator_key)
            aggregator.scalars = outlets.scalars
            folder.keep_config_path(config.path)
            joining = [to_checksum_address(account(key).address) for key in keys.nodes[len(trail.nodes) :]]
            federation.admit(owner, joining, staked=True)
            if corrupt:
                corrupt(aggregator)
            aggregator.post_bond()
            host.brief(aggregator, folder, url)
            aggregator.run(host.gather, progress, Courier(folder, aggregator.archive).ask)
            host.stop()

            target = Target.named(folder.path)
            verdict = examine(target, config.path, None, progress)
            if verdict.fault and verdict.fault.of_a_round and federation.read("challengeable", verdict.fault.round):
                log.warning("%s", dispute(aggregator.archive, auditor, verdict.fault.round))
                folder.write(folder.model, aggregator.archive.model_file(trail.tip))
            settle(trail, auditor, verdict)
            folder.remember(Deployment(address=federation.address, head=connection.head()))
            if outlets.report:
                from fedledger.auditor.report.page import write_report

                write_report(folder.report, target, verdict, trail)
            if verdict.fault:
                raise VerificationFailed(verdict)
            queries = Queries(target, trail)
            rounds = queries.rounds()
            if not any(row["included"] for row in rounds):
                raise Failure("no round had a quorum and a usable update, so the model is untrained")
            screens = screen_rows(aggregator.archive, trail.tip)
            caveats = {name: row["caveat"] for name, row in screens.items() if row["caveat"]}
            verdict = verdict.model_copy(update={"head": connection.head()})
            return Run(folder.path, terms, rounds, queries.nodes(), caveats, verdict)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
