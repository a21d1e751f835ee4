"""`grid.toml`, and the cells that it stands for."""

import re
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from fedledger.aggregator.defence import Defence
from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.screens import SCREENS
from fedledger.config.loading import read_settings
from fedledger.config.methods import Method, NamedMethod
from fedledger.config.schema import Aggregation
from fedledger.lab.attacks.own import attack_of
from fedledger.lab.datasets.experiment import Experiment
from fedledger.lab.datasets.splits import SPLITS
from fedledger.protocol.baffle import REVIEWS
from fedledger.protocol.document import Document, sha256
from fedledger.user_code.loading import code_hash


def _defence(value: Any) -> Any:
    """A screen or a review that is named alone goes with the plain mean, unless it is a rule too."""
    if not isinstance(value, str):
        return value
    if value in REVIEWS:
        return {"rule": "mean", "review": value}
    if value in SCREENS and not issubclass(SCREENS[value], Rule):
        return {"rule": "mean", "screens": [value]}
    return {} if value == "default" else {"rule": value}


class Grid(Experiment):
    """A `grid.toml`. Any key of `federation.toml` holds for every cell, except those that the grid varies."""

    hostile: NonNegativeInt | list[NonNegativeInt] | None = Field(
        default=None, description="use the number of nodes that attack, or list their indices"
    )
    baseline: Literal["absent", "none"] = Field(default="absent", description='use "absent" or "none"')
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
        for key, replacement in sorted(refused.items()):
            if key in self.model_fields_set:
                raise ValueError(f"{key}: remove it; here that is set by {replacement}")
        listed = self.attackers if isinstance(self.attackers, list) else range(self.attackers)
        if len(listed) >= self.nodes:
            raise ValueError(f"hostile: leaves no honest node; set it to {self.nodes - 1} or fewer")
        if len(set(listed)) < len(listed) or max(listed, default=0) >= self.nodes:
            raise ValueError(f"hostile: list each node once, by an index under {self.nodes}")
        return self

    @property
    def attackers(self) -> int | list[int]:
        """The number of attackers, or their indices."""
        return self.nodes // 5 if self.hostile is None else self.hostile


class Cell(Document):
    """One experiment of a grid: an attack, a defence, a split and a seed.

    `files` is the cell's own project: a config and, for built-in data, a task. `attack_code` holds the folder and the
    hash of an attack of the user's own.
    """

    attack: Method
    defence: str
    split: str
    seed: int
    hostile: int | list[int]
    unattacked: Method
    files: dict[str, str]
    code: str | None
    attack_code: tuple[Path, str] | None = None

    @property
    def name(self) -> str:
        """The cell's folder name. It ends in a hash of all inputs, so an edited grid never reuses a stale result."""
        words = re.sub(r"[^a-z0-9.]+", "-", f"{self.attack} {self.defence} {self.split} {self.seed}".lower())
        return f"{words[:100]}-{sha256(self.encode())[2:10]}"

    @property
    def baseline(self) -> "Cell":
        """The same cell without the attack."""
        return self.model_copy(update={"attack": self.unattacked, "attack_code": None})


def read_grid(path: Path) -> list[Cell]:
    """Reads and checks a grid, and returns its cells, with a baseline for each attack."""
    grid, folder = read_settings(path, Grid), path.parent
    attacks = [attack_of(method, folder) for method in grid.attacks]
    baseline = [] if all(attack.innocent for attack in attacks) else [Method(use=grid.baseline)]
    cells = []
    for seed, split, defence in product(grid.seeds, grid.splits, grid.defences):
        split.build(SPLITS, "splits")
        Defence.of(grid.model_copy(update={"aggregation": defence}), folder)
        files = grid.project(folder, split, {"seed": seed, "aggregation": _anchored(defence, folder)})
        shared: dict[str, Any] = {
            "defence": _label(defence),
            "split": str(split) if grid.data else "own",
            "seed": seed,
            "hostile": grid.attackers,
            "unattacked": Method(use=grid.baseline),
        }
        shared |= {"files": files, "code": grid.inputs_hash(folder, defence.methods)}
        for attack in baseline + grid.attacks:
            own = (folder, code_hash([folder / attack.file])) if attack.file else None
            cells.append(Cell.model_validate(shared | {"attack": attack, "attack_code": own}))
    return list({cell.name: cell for cell in cells}.values())


def _anchored(defence: Aggregation, folder: Path) -> dict[str, Any]:
    """A cell's config lies elsewhere, so the user's own files are named by their whole path."""
    table: dict[str, Any] = defence.model_dump(exclude_none=True)
    for method in filter(None, [table.get("rule"), *table.get("screens", [])]):
        method["use"] = str(folder / method["use"]) if ":" in method["use"] else method["use"]
    return table


def _label(defence: Aggregation) -> str:
    screens = ""
    if defence.screens is not None:
        screens = " with " + (", ".join(map(str, defence.screens)) or "no screens")
    others = defence.model_dump(exclude_none=True, exclude={"rule", "screens"})
    return f"{defence.rule or 'default'}{screens}" + "".join(f", {key} {getattr(defence, key)}" for key in others)
