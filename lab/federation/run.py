"""Runs a federation from its config to its audit, or resumes it."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from fedledger.absence import Reason, grouped
from fedledger.aggregator.defence import Defence
from fedledger.aggregator.tensorboard import Scalars
from fedledger.auditor.disputes import object_to
from fedledger.auditor.overview import Overview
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
from fedledger.contracts.membership import accept_officials
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Status
from fedledger.document import from_hex
from fedledger.errors import BadInput, Stalled
from fedledger.folder import Deployment, Folder
from fedledger.lab.federation.cluster import Cluster
from fedledger.lab.federation.courier import Courier
from fedledger.lab.federation.follower import Follower
from fedledger.lab.federation.keyring import Keyring, account, node_key
from fedledger.lab.federation.nursery import Nursery
from fedledger.lab.federation.report_keeper import ReportKeeper
from fedledger.lab.federation.workers import Workers
from fedledger.log_file import AGGREGATOR_LOG, logged_to
from fedledger.node.outbox import Outbox
from fedledger.own_projects import remember_project
from fedledger.progress import Progress, silent
from fedledger.protocol import require_current
from fedledger.rows import Row
from fedledger.seeds import Secrets
from fedledger.wire.messages import address_for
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
    could not judge the last round in full, with the reason. `overview` says who shaped the model and who did not, and
    `stakes` where each penalised node's stake is."""

    folder: Path
    terms: Terms
    rounds: list[Row]
    nodes: list[Row]
    caveats: dict[str, str]
    verdict: Verdict
    overview: Overview
    stakes: dict[int, str]


class Outlets(NamedTuple):
    """Where a run's results go, besides its folder. An experiment wants no report."""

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
    with Nursery() as nursery:
        pool = Workers(nursery, loaded, min(workers or cores(), loaded.terms.round_size))
        return run_on(pool, loaded, folder, progress, outlets=outlets, nursery=nursery)


def run_on(
    host: Host,
    config: Config,
    folder: Folder,
    progress: Progress,
    corrupt: "Callable[[Aggregator], None] | None" = None,
    outlets: Outlets = Outlets(),  # noqa: B008
    nursery: Nursery | None = None,
) -> Run:
    """`corrupt` is for experiments: it gets the aggregator before the first round, to make a cheat of it.

    With a `nursery` the audit runs beside the rounds, and not after them.
    """
    with ExitStack() as held:
        held.callback(host.stop)
        page = held.enter_context(ReportKeeper(folder, wanted=outlets.report))
        aggregator, url = _prepare(config, folder, outlets, held)
        page.withdraw("the run was started again, and has not reached its audit")
        if corrupt:
            corrupt(aggregator)
        aggregator.post_bond()
        host.brief(aggregator, folder, url)
        follower = nursery and Follower(nursery, folder.path, config.path)
        if follower:
            held.callback(follower.stop)

        def gather(round: RoundTrail) -> None:
            host.gather(round)
            if follower and round.parent:
                follower.nudge()

        stalled = None
        try:
            with aggregator.announcing_failure():
                aggregator.run(gather, progress, Courier(folder, aggregator.archive).ask)
        except Stalled as error:
            stalled = error
        host.stop()
        verdict = (follower and follower.verdict()) or examine(Target.named(folder.path), config.path, None, progress)
        progress("Auditing", verdict.rounds, len(aggregator.trail.line))
        if stalled and not verdict.fault:
            page.write(verdict, Queries(Target.named(folder.path), aggregator.trail))
            raise stalled
        return _conclude(aggregator, verdict, page)


def _prepare(config: Config, folder: Folder, outlets: Outlets, held: ExitStack) -> tuple["Aggregator", str]:
    """Founds the federation if it is new. Gives its aggregator, and the chain's URL."""
    # Imported here, so that the workers load torch meanwhile.
    from fedledger.aggregator.founding import Founding
    from fedledger.aggregator.loop import Aggregator
    from fedledger.learning.task import Task

    terms, task = config.terms, Task(config)
    founding = None if folder.deployed else Founding(task, auditors_close_windows=True)
    held.enter_context(folder.claim())
    held.enter_context(logged_to(folder.private / AGGREGATOR_LOG))
    if founding:
        folder.keep_store_url(outlets.store)
        Keyring.create(folder, terms.nodes)
    keys = Keyring.of(folder)
    owner, aggregator_key, auditor = account(keys.owner), account(keys.aggregator), account(keys.auditor)
    if founding:
        EmbeddedChain.create(folder.chain, [key.address for key in (owner, aggregator_key, auditor)])
    connection = Connection(rpc := Rpc(held.enter_context(EmbeddedChain.open(folder.chain))))
    url = held.enter_context(serve(rpc.app(), Listener()))
    if founding:
        secrets = Secrets.generate(repeatable=None if terms.privacy else terms.seed)
        founding.deploy(connection, folder, owner, aggregator_key.address, [auditor.address], secrets)
    federation = Federation(connection, folder.deployment().address)
    require_current(federation.protocol, "going on with it")
    log.info("chain at %s, contract %s", url, federation.address)
    aggregator = Aggregator(task, trail := Trail(federation), folder, aggregator_key)
    aggregator.scalars, aggregator.in_experiment = outlets.scalars, not outlets.report
    remember_project(folder, config.path)
    federation.admit(owner, [address_for(from_hex(key)) for key in keys.nodes[len(trail.nodes) :]], staked=True)
    for node in trail.nodes:
        # One user is every party here, so the nodes consent to any new officials at once.
        if node.status is Status.ACTIVE and node.accepted_at(trail.block) < trail.appointment:
            accept_officials(trail, node_key(folder, trail, node.index))
    if trail.bonded and trail.aggregator_accepted < trail.appointment:
        accept_officials(trail, aggregator_key)
    return aggregator, url


def _conclude(aggregator: "Aggregator", verdict: Verdict, page: ReportKeeper) -> Run:
    """The auditor's disputes and votes, and the report."""
    folder, trail, archive = aggregator.folder, aggregator.trail, aggregator.archive
    federation, target, auditor = trail.federation, Target.named(folder.path), account(Keyring.of(folder).auditor)
    fault = verdict.fault
    if fault and fault.overturns and federation.read("challengeable", fault.round):
        log.warning("%s", object_to(archive, auditor, fault))
        folder.write(folder.model, archive.model_file(trail.tip))
    settle(trail, auditor, verdict)
    folder.remember(Deployment(address=federation.address, head=(head := federation.connection.head())))
    queries = Queries(target, trail)
    page.write(verdict, queries)
    if verdict.fault:
        raise VerificationFailed(verdict)
    rounds = queries.rounds()
    if not any(row["included"] for row in rounds):
        raise Stalled("no round had a quorum and a usable update, so the model is untrained")
    caveats = {name: row["caveat"] for name, row in screen_rows(archive, trail.tip).items() if row["caveat"]}
    verdict = verdict.model_copy(update={"head": head})
    overview = _with_local_causes(Overview.of(queries), aggregator)
    stakes = {site.index: queries.explainer.money(trail.nodes[site.index]) for site in overview.penalised}
    return Run(folder.path, archive.agreement.terms, rounds, queries.nodes(), caveats, verdict, overview, stakes)


def _with_local_causes(overview: Overview, aggregator: "Aggregator") -> Overview:
    """Under privacy or hiding a cause stays in its node's own folder. Here that folder is the user's too."""
    trail = aggregator.trail
    if not aggregator.archive.agreement.terms.guarded:
        return overview
    outbox, sites = Outbox.of(aggregator.folder.private, aggregator.archive), []
    standing = {round.number for round in trail.line}
    for site in overview.sites:
        own = {round: Reason.of_cause(it) for round, it in outbox.abstentions(site.index).items() if round in standing}
        absences = grouped(aggregator.reasons.of_node(trail.nodes[site.index]) | own)
        sites.append(replace(site, included=[it for it in site.included if it not in own], absences=absences))
    return replace(overview, sites=sites)


def cores() -> int:
    """The processor cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
