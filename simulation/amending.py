"""Amendments under `run`, where one user is every party, and may amend or stop the run while it trains."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedledger.auditor.locator import FederationLocator
from fedledger.config.schema import Config
from fedledger.contracts import amendments
from fedledger.contracts.abi_types import Status
from fedledger.contracts.indexer import AmendmentState
from fedledger.contracts.ledger import Ledger
from fedledger.contracts.projects import HeldProjects
from fedledger.errors import BadInput
from fedledger.simulation.keyring import Keyring, account
from fedledger.storage.run_directory import RunDirectory


class Amended(Exception):
    """An amendment has been adopted, so the nodes must be started again with its version of the project."""


def project_in_force(folder: RunDirectory, given: Config, restarted: bool) -> Config:
    """The version of the project that a run goes on under.

    That is the given one, unless the run has been amended. An interrupted round is completed under its own version.
    Files that are no version at all are returned for the aggregator to refuse, unless the run has `restarted` itself.
    """
    if not folder.deployed or not folder.chain.is_dir():
        return given
    ledger = FederationLocator.named(folder.path).ledger()
    if not ledger.proposals:
        return given
    projects = HeldProjects(ledger, None, given)
    if not (restarted or projects.own_is_named):
        return given
    require_every_version(ledger, projects)
    return projects.find(ledger.version()) or given


def require_every_version(ledger: Ledger, projects: HeldProjects) -> None:
    """Refuses to go on without the project of an earlier round, which the run's audit will need."""
    first_rounds = {ledger.version(round.amendment): round for round in reversed(ledger.rounds) if not round.void}
    for version, round in first_rounds.items():
        if projects.held(version) is None:
            raise BadInput(
                f"the audit needs the project as it was in round {round.number}, and this user has no copy; restore "
                "those files in another folder, and run `fedledger keep RUN CONFIG` on them"
            )


def consent_for_all(ledger: Ledger, folder: RunDirectory, amendment: AmendmentState) -> None:
    """Accepts an amendment for the auditor and for every node that has not left."""
    keys = Keyring.of(folder)
    owner, auditor = account(keys.owner), account(keys.auditor)
    if auditor.address in ledger.auditors:
        amendments.answer(ledger, auditor, amendment, accepts=True)
    for node in ledger.nodes:
        if node.status in (Status.ACTIVE, Status.SUSPENDED) and node.address not in amendment.accepted:
            key = account(keys.nodes[node.index])
            ledger.federation.connection.fund(owner, key.address)
            amendments.answer(ledger, key, amendment, accepts=True)


@contextmanager
def announcing_chain(folder: RunDirectory, url: str) -> Iterator[None]:
    """Notes where a run serves its chain, for as long as it holds the chain's lock."""
    folder.write(_url_file(folder), url.encode())
    try:
        yield
    finally:
        _url_file(folder).unlink(missing_ok=True)


@contextmanager
def reaching_chain(target: FederationLocator) -> Iterator[tuple[Ledger, bool]]:
    """Gives a ledger that takes transactions, and whether it is reached through a `run` that is training now."""
    with ExitStack() as held:
        try:
            reached = held.enter_context(target.writable()), False
        except BadInput:
            if target.url or target.folder is None or not _url_file(target.folder).is_file():
                raise
            reached = FederationLocator(_url_file(target.folder).read_text("utf-8"), target.address).ledger(), True
        yield reached


def _url_file(folder: RunDirectory) -> Path:
    return folder.private / "chain-url"
