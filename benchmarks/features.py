"""Each feature through its command and its Python call, on a small input and on a tenfold one.

    python benchmarks/features.py [--cpu] [FEATURE ...]

The input grows in nodes, each with as much data, from 12 nodes. For `rounds` it grows in rounds, and for `parameters`
in those. `--cpu` gives the commands' CPU time alone, which other work on the machine disturbs least.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from fedledger.auditor import VerificationFailed, verify
from fedledger.auditor.audit import Audit
from fedledger.auditor.disputes import dispute
from fedledger.auditor.forensics import tracing, unlearning
from fedledger.auditor.locator import FederationLocator
from fedledger.auditor.verifier import Verifier
from fedledger.config.methods import Method
from fedledger.config.schema import Config
from fedledger.lab import run_certified, run_federation, run_grid, run_leakage
from fedledger.lab.attacks.aggregators import OffByOne, corruption
from fedledger.lab.attacks.attack import AttackerSet
from fedledger.lab.attacks.benign import Ordinary
from fedledger.lab.grid.in_process_backend import InProcessBackend
from fedledger.reporting.progress import silent
from fedledger.simulation import run as running
from fedledger.simulation.keyring import role_key
from fedledger.storage.run_directory import RunDirectory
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
def test_dataset(): return examples(300, 0)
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
ON_A_RUN = ["resume", "verify", "report", "dispute", "trace", "repair", "export", "inspect", "mend", "prune"]
# The command of `fedledger lab`, its Python call, and what its file adds to the federation's settings.
IN_THE_LAB = {
    "lab": ("run", run_grid, 'attacks = ["ipm"]\ndefences = ["median"]'),
    "certify": ("certify", run_certified, 'method = { use = "dpa", parts = 4 }'),
    "leakage": ("leakage", run_leakage, 'attacks = ["loss-threshold"]\ndefences = ["clip"]'),
}


def project(folder, feature, scale):
    """Writes a feature's task and config."""
    grown = {key: scale if feature == key else 1 for key in ("rounds", "parameters")}
    nodes = 12 * (1 if feature in grown else scale)
    folder.mkdir()
    (folder / "task.py").write_text(TASK.format(width=96 * grown["parameters"]))
    settings = f'task = "task.py"\nnodes = {nodes}\nrounds = {5 * grown["rounds"]}\n'
    (folder / "federation.toml").write_text(settings + RUNS.get(feature, MEAN))
    if feature in IN_THE_LAB:
        (folder / "lab.toml").write_text(settings + IN_THE_LAB[feature][2])
    return folder / "federation.toml"


def prepared(feature, config):
    """Gives the command's arguments and any Python call. Each finds a copy of the run in `run`."""
    folder, run = config.parent, config.parent / "run"
    if feature in RUNS:
        return ["run", config, "--out", run], lambda: run_federation(config, run)
    if feature in IN_THE_LAB:
        name, call, _ = IN_THE_LAB[feature]
        return ["lab", name, folder / "lab.toml", "--out", run], lambda: call(folder / "lab.toml", run)
    made(config, folder / "made", feature)
    wrong = folder / "wrong"
    save_file({"inputs": torch.rand(40, 1, 16, 16), "labels": torch.arange(40) % 10}, wrong)

    def audit():
        target = FederationLocator.named(run)
        return Audit(target, target.ledger(), Config.load(config))

    def disputed():
        target = FederationLocator.named(run)
        with target.writable() as ledger:
            fault = Verifier(target, Config.load(config)).follow(silent).fault
            dispute(target.verified_store(ledger), role_key(target.folder, "auditor"), fault.round)

    return {
        "resume": (["run", config, "--out", run], lambda: run_federation(config, run)),
        "verify": (["audit", "verify", run], lambda: verify(run)),
        "report": (["audit", "report", run], None),
        "dispute": (["audit", "dispute", run, 4], disputed),
        "trace": (["audit", "trace", run, wrong], lambda: tracing.trace(audit(), wrong, Method(use="gain"), silent)),
        "repair": (
            ["audit", "repair", run, 0, "--out", run / "repaired"],
            lambda: unlearning.repair(audit(), [0], run / "repaired", silent),
        ),
        "export": (["audit", "export", run, "--out", run / "export"], None),
        "inspect": (["audit", "inspect", run, wrong], None),
        "mend": (["audit", "mend", run, "reverse", "--out", run / "mended.safetensors"], None),
        "prune": (["prune", run], None),
    }[feature]


def made(config, out, feature):
    """Makes a run. For `resume` and `dispute` it stops a round short, and for `dispute` its last round is wrong."""

    def stop(label, done, total):
        if done == 4 and feature in ("resume", "dispute"):
            raise InterruptedError

    task, cheat = Task(Config.load(config)), corruption(OffByOne, 4) if feature == "dispute" else None
    with suppress(InterruptedError, VerificationFailed):
        running.run_on(InProcessBackend(Ordinary(), AttackerSet(task, 0)), task.config, RunDirectory(out), stop, cheat)


def seconds(work, folder, clock):
    """Times some work on a new copy of the run, as text."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    if (folder / "made").exists():
        shutil.copytree(folder / "made", folder / "run")
    started = clock()
    work()
    return f"{clock() - started:.1f}"


def fedledger(arguments):
    """Runs a command, and shows its output only if it fails."""
    done = subprocess.run(["fedledger", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def childrens_cpu():
    """The CPU time of the commands that have ended."""
    return os.times().children_user + os.times().children_system


def main(features, cpu):
    """Prints a row for each feature."""
    print("| Feature | Command: small, tenfold | Python: small, tenfold |\n|---|---|---|")
    for feature in features or [*RUNS, *ON_A_RUN, *IN_THE_LAB]:
        typed, called = [], []
        with tempfile.TemporaryDirectory() as temporary:
            for scale in (1, 10):
                folder = Path(temporary, str(scale))
                arguments, call = prepared(feature, project(folder, feature, scale))
                command = partial(fedledger, arguments)
                typed.append(seconds(command, folder, childrens_cpu if cpu else time.perf_counter))
                if call and not cpu:
                    called.append(seconds(call, folder, time.perf_counter))
        print(f"| {feature} | {', '.join(typed)} | {', '.join(called)} |", flush=True)


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name != "--cpu"], cpu="--cpu" in sys.argv)
