"""Runs every attack against every defence, and gathers a table and a sheet of pictures."""

from functools import partial
from pathlib import Path

from fedledger.config.methods import Method
from fedledger.config.schema import Config
from fedledger.lab.leakage import PRIVACY_ATTACKS
from fedledger.lab.leakage.figures import draw_sheet
from fedledger.lab.leakage.plan import Trial, read_plan
from fedledger.lab.leakage.simulator import LeakageSimulator
from fedledger.lab.results import claimed, in_parallel, write_project, write_table
from fedledger.protocol.document import Document, sha256
from fedledger.protocol.model_file import encode_weights, read_weights
from fedledger.reporting.progress import Progress
from fedledger.reporting.rows import Row
from fedledger.storage.atomic import write_durably
from fedledger.training.task import Task
from fedledger.training.threads import one_thread


class AttackFigures(Document):
    """The stored result of one attack under one defence."""

    figures: dict[str, float | None]


def run_trials(plan: Path, out: Path, workers: int | None, progress: Progress) -> list[Row]:
    """Runs the attacks that have no result in `out` yet, writes the table and the sheet, and returns the table."""
    trials, attacks = read_plan(plan)
    with claimed(out, "trials"):
        waiting = [trial for trial in trials if not all(_file(trial, attack, out).is_file() for attack in attacks)]
        # A defence that does not suit the task is refused before any attack has taken its time.
        for trial in waiting:
            _simulator(trial, out)
        in_parallel(partial(_run_trial, attacks=attacks, out=out), waiting, len(trials), workers, progress, "Defences")
        files = {(trial.defence, str(attack)): _file(trial, attack, out) for attack in attacks for trial in trials}
        found = {names: AttackFigures.decode(file.read_bytes()).figures for names, file in files.items()}
        columns = dict.fromkeys(column for figures in found.values() for column in figures)
        rows: list[Row] = [
            {"attack": attack, "defence": defence} | columns | figures for (defence, attack), figures in found.items()
        ]
        write_table(rows, out)
        drawn = {names: file.with_suffix(".safetensors") for names, file in files.items()}
        draw_sheet({names: read_weights(file) for names, file in drawn.items() if file.is_file()}, out / "sheet.png")
    return rows


def _simulator(trial: Trial, out: Path) -> LeakageSimulator:
    return LeakageSimulator(Task(Config.load(write_project(out / "trials" / trial.name, trial.files))))


def _run_trial(trial: Trial, attacks: list[Method], out: Path) -> None:
    with one_thread():
        simulator = _simulator(trial, out)
        accuracy = simulator.accuracy()
        for attack in attacks:
            file = _file(trial, attack, out)
            if not file.is_file():
                with simulator.task.user_code(f"the attack {attack.use}"):
                    leak = attack.build(PRIVACY_ATTACKS, "attacks").run(simulator)
                if leak.pictures:
                    pictures = dict(zip(("originals", "found"), leak.pictures, strict=True))
                    write_durably(file.with_suffix(".safetensors"), encode_weights(pictures))
                write_durably(file, AttackFigures(figures={"accuracy": accuracy, **leak.figures}).encode())


def _file(trial: Trial, attack: Method, out: Path) -> Path:
    return out / "trials" / trial.name / f"{attack.use}-{sha256(attack.encode())[2:10]}.json"
