"""`status` on runs of 100 and 1,000 rounds, and `provision` for 10 and 100 sites.

    python benchmarks/status.py FOLDER

The runs are made in FOLDER, and naming it again times the same runs. A time of `status` is a median of five.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from long_trail import TASK

CONFIG = 'task = "task.py"\nnodes = {}\nrounds = {}\n[aggregation]\nrule = "mean"\n'


def measure(label, *arguments, before=lambda: None, times=5):
    walls, processor = [], []
    for _ in range(times):
        before()
        started, used = time.perf_counter(), sum(os.times()[2:4])
        subprocess.run(["fedledger", *arguments], check=True, capture_output=True)
        walls.append(time.perf_counter() - started)
        processor.append(sum(os.times()[2:4]) - used)
    print(f"{label}: {statistics.median(walls):.2f} s, {statistics.median(processor):.2f} s of CPU", flush=True)


def time_status(folder, rounds):
    config, run = folder / f"{rounds}-rounds.toml", folder / f"run-{rounds}"
    saved = run / "private/status.json"
    if not (run / "report.html").exists():
        config.write_text(CONFIG.format(3, rounds))
        command = ["fedledger", "run", config, "--out", run, "--workers", "1"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as running:
            while running.poll() is None and not (run / f"store/rounds/{rounds * 9 // 10:05}").exists():
                time.sleep(0.1)
            measure(f"status, {rounds} rounds, in progress", "status", run)
    measure(f"status, {rounds} rounds, finished", "status", run)
    saved.rename(run / "aside")
    measure(f"status, {rounds} rounds, from the trail", "status", run)
    (run / "aside").rename(saved)


def time_provision(folder, sites):
    config, kits = folder / f"{sites}-sites.toml", folder / "kits"
    config.write_text(CONFIG.format(sites, 5))
    arguments = "provision", config, "--out", kits
    measure(f"provision, {sites} sites", *arguments, before=lambda: shutil.rmtree(kits, ignore_errors=True), times=1)


def main(folder):
    folder.mkdir(exist_ok=True)
    (folder / "task.py").write_text(TASK)
    for rounds in (100, 1000):
        time_status(folder, rounds)
    for sites in (10, 100):
        time_provision(folder, sites)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
