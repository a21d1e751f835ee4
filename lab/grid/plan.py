"""`grid.toml`, and the cells that it stands for."""

import re
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from fedledger.aggregator.defence import Defence
from fedledger.code import code_hash
from fedledger.config import Aggregation, Method, NamedMethod
from fedledger.document import Document, sha256
from fedledger.lab.attacks import ATTACKS
from fedledger.lab.datasets.experiment import Experiment
from fedledger.lab.datasets.splits import SPLITS
from fedledger.settings import read_settings

ABSENT = Method(use="absent")


def _defence(value: Any) -> Any:
    return value if not isinstance(value, str) else {} if value == "default" else {"rule": value}


class Grid(Experiment):
    """Any key of `federation.toml` holds for every cell, except those that the grid varies."""

    hostile: int | None = Field(default=None, ge=0, description="use the number of nodes that play an attack")
    attacks: list[NamedMethod] = Field(
        default=[Method(use="none")], min_length=1, description="list names from `fedledger lab list`"
    )
    defences: list[Annotated[Aggregation, BeforeValidator(_defence)]] = Field(
        default=[Aggregation()], min_length=1, description='list "default", rules, or { rule = ..., screens = [...] }'
    )
    splits: list[NamedMethod] = Field(
        default=[Method(use="iid")], min_length=1, description="list names from `fedledger lab list`"
    )
    seeds: list[int] = Field(default=[0], min_length=1, description="list whole numbers")

    @model_validator(mode="after")
    def _varied(self) -> Self:
        refused = {"seed": "seeds", "aggregation": "defences"}
        for key in sorted(refused.keys() & self.model_fields_set):
            raise ValueError(f"{key}: remove it; here that is set by {refused[key]}")
        if self.players >= self.nodes:
            raise ValueError(f"hostile: leaves no honest node; set it to {self.nodes - 1} or fewer")
        return self

    @property
    def players(self) -> int:
        return self.nodes // 5 if self.hostile is None else self.hostile


class Cell(Document):
    """`files` is the cell's own project: a config and, for built-in data, a task."""

    attack: Method
    defence: str
    split: str
    seed: int
    players: int
    files: dict[str, str]
    code: str | None

    @property
    def name(self) -> str:
        """Ends in a hash of all that the result depends on, so that an edited grid never reuses a stale one."""
        words = re.sub(r"[^a-z0-9.]+", "-", f"{self.attack} {self.defence} {self.split} {self.seed}".lower())
        return f"{words[:100]}-{sha256(self.encode())[2:10]}"

    @property
    def baseline(self) -> "Cell":
        return self.model_copy(update={"attack": ABSENT})


def read_grid(path: Path) -> list[Cell]:
    """Checks the whole grid. Each attack's baseline, with its players absent, is added."""
    grid, folder = read_settings(path, Grid), path.parent
    attacks = [method.build(ATTACKS, "attacks") for method in grid.attacks]
    baseline = [] if all(attack.innocent for attack in attacks) else [ABSENT]
    cells = []
    for seed, split, defence in product(grid.seeds, grid.splits, grid.defences):
        split.build(SPLITS, "splits")
        Defence.of(grid.model_copy(update={"aggregation": defence}), folder)
        files = grid.project(folder, split, {"seed": seed, "aggregation": _anchored(defence, folder)})
        own = [folder / name for name in (grid.task, *(it.file for it in defence.methods)) if name]
        shared = {
            "defence": _label(defence),
            "split": str(split) if grid.data else "own",
            "seed": seed,
            "players": grid.players,
        }
        code = code_hash(own) if own else None
        cells += [
            Cell.model_validate(shared | {"attack": it, "files": files, "code": code}) for it in baseline + grid.attacks
        ]
    return list({cell.name: cell for cell in cells}.values())


def _anchored(defence: Aggregation, folder: Path) -> dict[str, Any]:
    """A cell's config lies elsewhere, so the user's own files are named by their whole path."""
    table: dict[str, Any] = defence.model_dump(exclude_none=True)
    for method in filter(None, [table.get("rule"), *table.get("screens", [])]):
        method["use"] = str(folder / method["use"]) if ":" in method["use"] else method["use"]
    return table


def _label(defence: Aggregation) -> str:
    screens = "" if defence.screens is None else f" with {', '.join(map(str, defence.screens)) or 'no screens'}"
    return f"{defence.rule or 'default'}{screens}"
