"""Runs one cell as a real federation, and scores it."""

from functools import partial
from pathlib import Path
from statistics import fmean

from fedledger.auditor.locator import FederationLocator
from fedledger.auditor.queries import Queries
from fedledger.config.schema import Config
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.lab.attacks.attack import Attack, AttackerSet
from fedledger.lab.attacks.own import attack_of
from fedledger.lab.grid.audited_backend import AuditedBackend, LabVisits
from fedledger.lab.grid.in_process_backend import InProcessBackend
from fedledger.lab.grid.plan import Cell
from fedledger.lab.grid.update_cache import UpdateCache
from fedledger.lab.results import until_stalled, write_project
from fedledger.protocol.document import Document
from fedledger.protocol.model_file import read_weights
from fedledger.reporting.progress import silent
from fedledger.simulation.run import run_on
from fedledger.storage.atomic import write_durably
from fedledger.storage.run_directory import RunDirectory
from fedledger.training.model_cache import ModelCache, on_model
from fedledger.training.task import Task
from fedledger.training.threads import one_thread
from fedledger.user_code.loading import users_code

_LAST_ROUNDS = 5
_CURVE_INPUTS = 256
_RESULT = "result.json"


class Result(Document):
    """The figures of one cell.

    `caught` gives each attacker penalised under the attack's own offence, and the rounds that this took.
    """

    curve: list[float | None]
    accuracy: float | None
    loss: float | None
    attack_success: float | None
    success_curve: list[float | None]
    honest_nodes: int
    honest_left_out: float
    honest_penalised: int
    honest_slashed: int
    cheaters: int
    cheaters_left_out: float | None
    cheaters_penalised: int
    cheaters_slashed: int
    caught: dict[int, int]
    site_audits: int = 0


def result_of(cell: Cell, out: Path) -> Result | None:
    """Returns a cell's stored result, if it has been run."""
    path = _home(cell, out) / _RESULT
    return Result.decode(path.read_bytes()) if path.is_file() else None


def run_cell(cell: Cell, out: Path) -> None:
    """Runs one cell's federation under its attack, and stores the result."""
    write_project(_home(cell, out), cell.files)
    attack, attackers = _parts(cell, out)
    followed = cell.attack.use in ("absent", "none") and not (
        attackers.task.terms.capabilities.adds_noise or attackers.task.terms.updates_are_perturbed
    )
    cache = UpdateCache(out / "turns" / cell.baseline.name, keep=followed)
    folder = RunDirectory(_home(cell, out) / "run")
    # An attack may wreck the model so that every node diverges. That is a result too.
    with one_thread(), until_stalled(cell.name):
        if attackers.task.terms.site_audits.enabled:
            backend, visits = AuditedBackend(attack, attackers), LabVisits(attack, attackers)
            run_on(backend, attackers.task.config, folder, silent, site_visits=visits)
        else:
            run_on(InProcessBackend(attack, attackers, cache), attackers.task.config, folder, silent)
    with one_thread():
        result = _score(Queries(FederationLocator.named(folder.path)), attack, attackers)
    write_durably(_home(cell, out) / _RESULT, result.encode())


def unattacked_success(cell: Cell, out: Path) -> float | None:
    """Returns the success of the cell's attack on its baseline's model."""
    attack, attackers = _parts(cell, out)
    with users_code("the attack"):
        return on_model(
            attackers.task,
            read_weights(RunDirectory(_home(cell.baseline, out) / "run").model),
            partial(attack.success, attackers),
        )


def _successes(
    attack: Attack, attackers: AttackerSet, verified_store: VerifiedStore
) -> tuple[float | None, list[float | None]]:
    """The last model's, and each round's on fewer inputs."""
    models = ModelCache(attackers.task)

    def of(round: int, most: int | None) -> float | None:
        with users_code("the attack"):
            return models.run(
                verified_store.model(round) | verified_store.frozen, partial(attack.success, attackers, most=most)
            )

    last = of(verified_store.ledger.tip, None)
    return last, [] if last is None else [of(round.number, _CURVE_INPUTS) for round in verified_store.ledger.line]


def _home(cell: Cell, out: Path) -> Path:
    return out / "cells" / cell.name


def _parts(cell: Cell, out: Path) -> tuple[Attack, AttackerSet]:
    attack = attack_of(cell.attack, cell.attack_code[0] if cell.attack_code else out)
    return attack, AttackerSet(Task(Config.load(_home(cell, out) / "federation.toml")), cell.hostile)


def _score(queries: Queries, attack: Attack, attackers: AttackerSet) -> Result:
    assert queries.verified_store
    rounds, nodes = queries.rounds(), queries.nodes()
    success, successes = _successes(attack, attackers, queries.verified_store)
    guilty = set() if attack.innocent else set(attackers.nodes)
    honest = [node for node in nodes if node["index"] not in guilty]
    cheaters = [node for node in nodes if node["index"] in guilty]

    def last(metric: str) -> float | None:
        values = [row["metrics"].get(metric) for row in rounds[-_LAST_ROUNDS:]]
        return None if None in values else fmean(values)

    def left_out(cheating: bool) -> float | None:
        verdicts = [
            kind == "excluded"
            for row in rounds
            for kind in ("included", "excluded")
            for node in row[kind]
            if (node in guilty) == cheating and (not cheating or attack.acts_in(row["round"]))
        ]
        return fmean(verdicts) if verdicts else None

    return Result(
        curve=[row["metrics"].get("accuracy") for row in rounds],
        accuracy=last("accuracy"),
        loss=last("loss"),
        attack_success=success,
        success_curve=successes,
        site_audits=sum(len(node.audits) for node in queries.verified_store.ledger.nodes),
        honest_nodes=len(honest),
        honest_left_out=left_out(False) or 0.0,
        honest_penalised=sum(bool(node["penalties"]) for node in honest),
        honest_slashed=sum(node["status"] == "banned" for node in honest),
        cheaters=len(cheaters),
        cheaters_left_out=left_out(True),
        cheaters_penalised=sum(bool(node["penalties"]) for node in cheaters),
        cheaters_slashed=sum(node["status"] == "banned" for node in cheaters),
        caught={
            node["index"]: penalty["round"] - attack.start + 1
            for node in cheaters
            for penalty in node["penalties"]
            if penalty["offence"] in (attack.offence, "site-audit")
        },
    )
