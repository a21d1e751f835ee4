"""Runs every attack against every defence, and gathers a table and a sheet of pictures."""

from functools import partial
from pathlib import Path

from fedledger.config.methods import Method
from fedledger.config.schema import Config
from fedledger.lab.leakage import SNOOPS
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


class Found(Document):
    figures: dict[str, float | None]


def run_trials(plan: Path, out: Path, workers: int | None, progress: Progress) -> list[Row]:
    trials, attacks = read_plan(plan)
    with claimed(out, "trials"):
        waiting = [trial for trial in trials if not all(_file(trial, it, out).is_file() for it in attacks)]
        # A defence that does not suit the task is refused before any attack has taken its time.
        for trial in waiting:
            _bench(trial, out)
        in_parallel(partial(_try, attacks=attacks, out=out), waiting, len(trials), workers, progress, "Defences")
        files = {(trial.defence, str(it)): _file(trial, it, out) for it in attacks for trial in trials}
        found = {names: Found.decode(file.read_bytes()).figures for names, file in files.items()}
        columns = dict.fromkeys(column for figures in found.values() for column in figures)
        rows: list[Row] = [
            {"attack": attack, "defence": defence} | columns | it for (defence, attack), it in found.items()
        ]
        write_table(rows, out)
        drawn = {names: file.with_suffix(".safetensors") for names, file in files.items()}
        draw_sheet({names: read_weights(file) for names, file in drawn.items() if file.is_file()}, out / "sheet.png")
    return rows


def _bench(trial: Trial, out: Path) -> LeakageSimulator:
    return LeakageSimulator(Task(Config.load(write_project(out / "trials" / trial.name, trial.files))))


def _try(trial: Trial, attacks: list[Method], out: Path) -> None:
    with one_thread():
        accuracy = (bench := _bench(trial, out)).accuracy()
        for attack in attacks:
            if not (file := _file(trial, attack, out)).is_file():
                with bench.task.user_code(f"the attack {attack.use}"):
                    leak = attack.build(SNOOPS, "attacks").run(bench)
                if leak.pictures:
                    pictures = dict(zip(("originals", "found"), leak.pictures, strict=True))
                    write_durably(file.with_suffix(".safetensors"), encode_weights(pictures))
                write_durably(file, Found(figures={"accuracy": accuracy, **leak.figures}).encode())


def _file(trial: Trial, attack: Method, out: Path) -> Path:
    return out / "trials" / trial.name / f"{attack.use}-{sha256(attack.encode())[2:10]}.json"
