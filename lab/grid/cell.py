"""Runs one cell as a real federation, and scores it."""

from contextlib import suppress
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from fedledger.auditor.queries import Queries
from fedledger.auditor.target import Target
from fedledger.config import Config
from fedledger.disk import write_durably
from fedledger.document import Document
from fedledger.errors import Stalled
from fedledger.folder import Folder
from fedledger.lab.attacks import ATTACKS
from fedledger.lab.attacks.attack import Attack, Cast
from fedledger.lab.federation.run import run_on
from fedledger.lab.grid.plan import Cell
from fedledger.lab.grid.theatre import Theatre
from fedledger.lab.grid.turns import SharedTurns
from fedledger.learning.task import Task
from fedledger.learning.threads import one_thread
from fedledger.learning.workbench import on_model
from fedledger.model import read_weights
from fedledger.progress import silent
from fedledger.rows import Row

_LAST_ROUNDS = 5
_RESULT = "result.json"


class Result(Document):
    """`caught` gives each player penalised under the attack's own offence, and the rounds that this took."""

    curve: list[float | None]
    accuracy: float | None
    loss: float | None
    honest_nodes: int
    honest_left_out: float
    honest_penalised: int
    honest_slashed: int
    cheaters: int
    cheaters_left_out: float | None
    cheaters_penalised: int
    cheaters_slashed: int
    caught: dict[int, int]


def result_of(cell: Cell, out: Path) -> Result | None:
    path = _home(cell, out) / _RESULT
    return Result.decode(path.read_bytes()) if path.is_file() else None


def play(cell: Cell, out: Path) -> None:
    for name, text in cell.files.items():
        write_durably(_home(cell, out) / name, text.encode())
    attack, cast = _parts(cell, out)
    followed = cell.attack.use in ("absent", "none") and not (cast.task.terms.privacy or cast.task.terms.blurred)
    turns = SharedTurns(out / "turns" / cell.baseline.name, keep=followed)
    folder = Folder(_home(cell, out) / "run")
    # An attack may wreck the model so that every node diverges. That is a result too.
    with one_thread(), suppress(Stalled):
        run_on(Theatre(attack, cast, turns), cast.task.config, folder, silent)
    queries = Queries(Target.named(folder.path))
    write_durably(_home(cell, out) / _RESULT, _score(queries.rounds(), queries.nodes(), attack, cast).encode())


def attack_success(cell: Cell, out: Path) -> tuple[float, float] | None:
    """The share of the attack's test inputs put in its target class, by the cell's model and by its baseline's."""
    attack, cast = _parts(cell, out)
    if (probe := attack.probe(cast)) is None or not len(probe):
        return None

    @torch.no_grad()
    def success(model: nn.Module) -> float:
        batches = (
            cast.task.to_device((inputs, torch.full((len(inputs),), cast.target))) for inputs in probe.split(512)
        )
        return sum(
            int((cast.task.forward(model.eval(), it)[0].argmax(1) == cast.target).sum()) for it in batches
        ) / len(probe)

    attacked, clean = (read_weights(Folder(_home(it, out) / "run").model) for it in (cell, cell.baseline))
    return on_model(cast.task, attacked, success), on_model(cast.task, clean, success)


def _home(cell: Cell, out: Path) -> Path:
    return out / "cells" / cell.name


def _parts(cell: Cell, out: Path) -> tuple[Attack, Cast]:
    return cell.attack.build(ATTACKS, "attacks"), Cast(
        Task(Config.load(_home(cell, out) / "federation.toml")), cell.players
    )


def _score(rounds: list[Row], nodes: list[Row], attack: Attack, cast: Cast) -> Result:
    guilty = set() if attack.innocent else set(cast.players)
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
            if penalty["offence"] == attack.offence
        },
    )
