"""Each feature through its command and its Python call, on a small input and on a tenfold one.

    python benchmarks/features.py [FEATURE ...]

The input grows in nodes, each with as much data, from 12 nodes.
For `rounds` it grows in rounds, and for `parameters` in those.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save_file

from fedledger.auditor import VerificationFailed, verify
from fedledger.auditor.audit import Audit
from fedledger.auditor.disputes import dispute
from fedledger.auditor.forensics import tracing, unlearning
from fedledger.auditor.locator import FederationLocator
from fedledger.auditor.report.page import write_report
from fedledger.auditor.verifier import Verifier
from fedledger.config.methods import Method
from fedledger.config.schema import Config
from fedledger.lab import run_federation, run_grid
from fedledger.lab.attacks.aggregators import OffByOne, corruption
from fedledger.lab.attacks.attack import AttackerSet
from fedledger.lab.attacks.benign import Ordinary
from fedledger.lab.grid.in_process_backend import InProcessBackend
from fedledger.reporting.progress import silent
from fedledger.simulation import run as running
from fedledger.training.task import Task

TASK = """
import torch
from torch import nn

def examples(count, seed):
    random = torch.Generator().manual_seed(seed)
    shapes = torch.rand(10, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(10, (count,), generator=random)
    coarse = shapes[labels] + 0.5 * torch.rand(count, 1, 4, 4, generator=random)
    fine = nn.functional.interpolate(coarse, 16) + 0.2 * torch.rand(count, 1, 16, 16, generator=random)
    return torch.utils.data.TensorDataset(fine, labels)

def model(): return nn.Sequential(nn.Flatten(), nn.Linear(256, {width}), nn.ReLU(), nn.Linear({width}, 10))
def dataset(node): return examples(100, 2 + node.index)
def validation_dataset(): return examples(300, 1)
"""
MEAN = '[aggregation]\nrule = "mean"'
RUNS = {
    "plain": MEAN,
    "screens": "",
    "rounds": "",
    "parameters": "",
    "central": f'{MEAN}\n[privacy]\nmode = "central"\nepsilon = 8.0',
    "local": f'{MEAN}\n[training]\nlearning_rate = 1.0\n[privacy]\nmode = "local"\nepsilon = 8.0',
    "masking": '[aggregation]\nhiding = "masking"',
    "homomorphic": '[aggregation]\nhiding = "homomorphic"',
}


def project(folder, feature, scale):
    grown = {key: scale if feature == key else 1 for key in ("rounds", "parameters")}
    nodes = 12 * (1 if feature in grown else scale)
    folder.mkdir()
    (folder / "task.py").write_text(TASK.format(width=96 * grown["parameters"]))
    settings = f'task = "task.py"\nnodes = {nodes}\nrounds = {5 * grown["rounds"]}\n'
    (folder / "federation.toml").write_text(settings + RUNS.get(feature, MEAN))
    (folder / "grid.toml").write_text(f'{settings}attacks = ["ipm"]\ndefences = ["median"]')
    return folder / "federation.toml"


def prepared(feature, config):
    """Gives the command's arguments and the Python call. Each finds a copy of the run in `run`."""
    folder, run = config.parent, config.parent / "run"
    if feature in RUNS:
        return ["run", config, "--out", run], lambda: run_federation(config, run)
    if feature == "lab":
        return ["lab", "run", folder / "grid.toml", "--out", run], lambda: run_grid(folder / "grid.toml", run)
    made(config, folder / "made", feature)
    save_file({"inputs": torch.rand(40, 1, 16, 16), "labels": torch.arange(40) % 10}, wrong := folder / "wrong")

    def audit():
        return Audit(target := FederationLocator.named(run), target.ledger(), Config.load(config))

    def disputed():
        with (target := FederationLocator.named(run)).writable() as ledger:
            fault = Verifier(target, Config.load(config)).follow(silent).fault
            dispute(
                target.verified_store(ledger), running.account(running.Keyring.of(target.folder).auditor), fault.round
            )

    return {
        "resume": (["run", config, "--out", run], lambda: run_federation(config, run)),
        "verify": (["audit", "verify", run], lambda: verify(run)),
        "report": (
            ["audit", "report", run],
            lambda: write_report(run / "report.html", FederationLocator.named(run), verify(run)),
        ),
        "dispute": (["audit", "dispute", run, 4], disputed),
        "trace": (["audit", "trace", run, wrong], lambda: tracing.trace(audit(), wrong, Method(use="gain"), silent)),
        "repair": (
            ["audit", "repair", run, 0, "--out", run / "repaired"],
            lambda: unlearning.repair(audit(), [0], run / "repaired", silent),
        ),
    }[feature]


def made(config, out, feature):
    """For `resume` and `dispute` it stops a round short, and for `dispute` its last round is wrong."""

    def stop(label, done, total):
        if done == 4 and feature in ("resume", "dispute"):
            raise InterruptedError

    task, cheat = Task(Config.load(config)), corruption(OffByOne, 4) if feature == "dispute" else None
    with suppress(InterruptedError, VerificationFailed):
        running.run_on(
            InProcessBackend(Ordinary(), AttackerSet(task, 0)), task.config, running.Folder(out), stop, cheat
        )


def seconds(work, folder):
    shutil.rmtree(folder / "run", ignore_errors=True)
    if (folder / "made").exists():
        shutil.copytree(folder / "made", folder / "run")
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main(features):
    print("| Feature | Command: small, tenfold | Python: small, tenfold |\n|---|---|---|")
    for feature in features or [*RUNS, "resume", "verify", "report", "dispute", "trace", "repair", "lab"]:
        found = []
        with tempfile.TemporaryDirectory() as temporary:
            for scale in (1, 10):
                arguments, call = prepared(feature, project(folder := Path(temporary, str(scale)), feature, scale))
                command = ["fedledger", *map(str, arguments)]
                typed = seconds(lambda it=command: subprocess.run(it, check=True, capture_output=True), folder)
                found.append((typed, seconds(call, folder)))
        print(
            f"| {feature} |", *(f"{small:.1f}, {large:.1f} |" for small, large in zip(*found, strict=True)), flush=True
        )


if __name__ == "__main__":
    main(sys.argv[1:])
