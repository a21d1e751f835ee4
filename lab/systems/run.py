"""`fedledger lab run` on a file that names `systems`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from fedledger.config.loading import read_settings
from fedledger.config.methods import Method, NamedMethod
from fedledger.config.schema import Config
from fedledger.lab.datasets.experiment import Experiment
from fedledger.lab.results import claimed, write_project, write_table
from fedledger.lab.systems import SYSTEMS
from fedledger.lab.systems.system import Testbed
from fedledger.protocol.document import sha256
from fedledger.reporting.progress import Progress
from fedledger.reporting.rows import Row
from fedledger.training.task import Task
from fedledger.training.threads import one_thread

_UNUSED_KEYS = {"aggregation", "privacy", "nodes_per_round", "quorum"}


class SystemsPlan(Experiment):
    """A `federation.toml`, or built-in data, with the systems to run on it."""

    systems: list[NamedMethod] = Field(min_length=1, description="list names from `fedledger lab list`")
    split: NamedMethod = Field(default=Method(use="iid"), description="use a name from `fedledger lab list`")

    @model_validator(mode="after")
    def _no_unused_keys(self) -> Self:
        unused = _UNUSED_KEYS & self.model_fields_set
        if unused:
            raise ValueError(f"{min(unused)}: remove it; here each system has its own settings")
        return self


class _AnyPlan(BaseModel):
    systems: Any = None


def names_systems(path: Path) -> bool:
    """Whether a lab file is a plan of systems, and not a grid."""
    return read_settings(path, _AnyPlan).systems is not None


def run_systems(path: Path, out: Path, progress: Progress) -> list[Row]:
    """Runs each system of a plan beside its control, writes the table in `out`, and returns it."""
    plan = read_settings(path, SystemsPlan)
    systems = {str(method): method.build(SYSTEMS, "systems") for method in plan.systems}

    def task_with(changes: dict[str, Any]) -> Task:
        files = plan.project(path.parent, plan.split, changes)
        return Task(Config.load(write_project(out / "projects" / sha256(repr(files).encode())[2:10], files)))

    rows: list[Row] = []
    with claimed(out, "projects"), one_thread():
        testbed = Testbed(task_with)
        for done, (name, system) in enumerate(systems.items(), 1):
            rows += [{"system": name} | asdict(comparison) for comparison in system.run(testbed)]
            progress("Systems", done, len(systems))
        write_table(rows, out)
    return rows
