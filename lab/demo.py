"""The demos: real federations, with cheating nodes or a cheating aggregator."""

from collections.abc import Callable
from pathlib import Path

from fedledger.auditor.locator import FederationLocator
from fedledger.auditor.verdict import VerificationFailed
from fedledger.config.schema import Config
from fedledger.contracts.abi_types import StakeState
from fedledger.contracts.membership import replace_aggregator
from fedledger.errors import BadInput, Failure
from fedledger.examples import copy_example
from fedledger.reporting.progress import Progress
from fedledger.simulation.keyring import Keyring, account
from fedledger.simulation.run import OutputOptions, Run, run_federation
from fedledger.storage.run_directory import RunDirectory

_CHEATED_ROUND = 3


def run_demo(out: Path, seed: int, progress: Progress) -> tuple[Run, dict[int, str]]:
    """Runs the demo with cheating nodes. Returns the run, and the offence of each node that really cheated."""
    config = _project(RunDirectory(out), "demo", seed)
    run = run_federation(config.path, out, progress=progress)

    from fedledger.training.task import Task

    return run, dict(Task(config).module.CHEATERS)


def run_cheating_aggregator(out: Path, seed: int, progress: Progress, tell: Callable[[str], None]) -> Run:
    """Runs the demo of a fraud proof against the aggregator.

    Raises unless the cheat is proven, its bond taken, and the run then completed and verified.
    """
    from fedledger.lab.attacks.aggregators import OffByOne, corruption
    from fedledger.lab.attacks.attack import AttackerSet
    from fedledger.lab.attacks.benign import Ordinary
    from fedledger.lab.grid.in_process_backend import InProcessBackend
    from fedledger.simulation.run import run_on
    from fedledger.training.task import Task

    folder = RunDirectory(out)
    if folder.deployed:
        raise BadInput(f"{out} already holds a run; name a new folder")
    config = _project(folder, "starter", seed)
    backend = InProcessBackend(Ordinary(), AttackerSet(Task(config), 0))
    tell(f"The aggregator will change the last bit of one coordinate of round {_CHEATED_ROUND}'s aggregate.")
    try:
        run_on(backend, config, folder, progress, corruption(OffByOne, _CHEATED_ROUND))
    except VerificationFailed as failure:
        tell(f"The auditor's replay failed at {failure.verdict.fault}.")
    with FederationLocator.named(out).writable() as ledger:
        cheated = ledger.rounds[_CHEATED_ROUND - 1]
        if cheated.overturned_by not in ledger.auditors or ledger.bonds[cheated.aggregator] is not StakeState.POOL:
            raise Failure("the cheat was not proven to the contract")
        void = ", ".join(str(round.number) for round in ledger.rounds if round.void)
        tell(f"Rounds {void} are void. Half of the bond of {config.terms.money.bond:g} ether goes to the challenger.")
        keys = Keyring.of(folder).with_new_aggregator(folder)
        replace_aggregator(ledger, account(keys.owner), account(keys.aggregator).address)
        tell(f"The owner names a new aggregator, which goes on from the model of round {ledger.tip}.")
    return run_on(backend, config, folder, progress, outputs=OutputOptions(report=True))


def _project(folder: RunDirectory, example: str, seed: int) -> Config:
    path = folder.path / "project" / "federation.toml"
    with folder.claim():
        if not path.exists():
            copy_example(example, path.parent)
            path.write_text(f"seed = {seed}\n{path.read_text('utf-8')}", "utf-8")
    config = Config.load(path)
    if config.terms.seed != seed:
        raise BadInput(f"{folder.path} holds the demo with seed {config.terms.seed}; name another folder")
    return config
