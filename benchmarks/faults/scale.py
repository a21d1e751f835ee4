"""Many large updates, one very large model, many nodes and many rounds.

python benchmarks/faults/scale.py [updates] [model] [nodes] [rounds]
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from parties import NODES, Parties, peak_memory, until

from fedledger.lab import run_federation

# Noise stands in for training, which is not what is measured here.
UNTRAINED = """
import torch, torchvision

def model():
    return {}

def dataset(node):
    return [0]

def train(model, dataset, node):
    for parameter in model.parameters():
        parameter.data += 1e-3 * torch.rand_like(parameter)
"""


def project(folder, settings, model=None):
    shutil.copy(Path(__file__).with_name("task.py"), folder)
    if model:
        (folder / "task.py").write_text(UNTRAINED.format(model))
    (folder / "federation.toml").write_text(f'task = "task.py"\n{settings}')
    return folder / "federation.toml"


def updates(folder):
    """The process that is measured holds the chain and the auditor too."""
    settings = 'nodes = 100\nrounds = 1\n[aggregation]\nrule = "trimmed-mean"'
    config, peak = project(folder, settings, "torchvision.models.resnet18(num_classes=10)"), 0
    run = psutil.Popen(["fedledger", "run", config, "--out", folder / "run"], stderr=subprocess.DEVNULL)
    while run.status() != psutil.STATUS_ZOMBIE:
        peak = peak_memory(run)
        time.sleep(0.1)
    return f"100 ResNet-18 updates: exit status {run.wait()}, at most {peak:.2f} GB"


def model(folder):
    """The nodes take turns, so that one machine's memory is enough."""
    project(folder, 'nodes = 3\nrounds = 1\n[aggregation]\nrule = "mean"', "torch.nn.Linear(12288, 12288)")
    with Parties(folder) as parties:
        started = time.monotonic()
        for words in ("joined", "answered"):
            for name in NODES:
                parties.start(name)
                until(lambda name=name, words=words: words in parties.log(name))
                node = peak_memory(parties.running[name])
                parties.kill(name)
            if words == "joined":
                parties.start("aggregator")
        until(lambda: "finished" in parties.log("aggregator"))
        figures = f"{time.monotonic() - started:.0f} s, aggregator {peak_memory(parties.running['aggregator']):.1f} GB"
        return f"604 MB over HTTP: {figures}, a node {node:.1f} GB; verified: {parties.verified()}"


def nodes(folder):
    started, run = time.monotonic(), run_federation(project(folder, "nodes = 1000\nrounds = 1"), folder / "run")
    answered = len(run.rounds[0]["included"]) + len(run.rounds[0]["excluded"])
    return f"{answered} nodes in one round: {time.monotonic() - started:.0f} s; verified: {run.verdict.verified}"


def rounds(folder):
    """In this process's CPU time, which other work on the machine disturbs least."""
    config, marks = project(folder, "nodes = 4\nrounds = 520"), []

    def stop_after_510(label, done, total):
        marks.append((time.process_time(), psutil.Process().memory_info().rss))
        if done == 510:
            raise InterruptedError

    try:
        run_federation(config, folder / "run", workers=1, progress=stop_after_510)
    except InterruptedError:
        started, journal = time.monotonic(), folder / "run/chain/journal.jsonl"
    size, run = (
        journal.stat().st_size,
        psutil.Popen(["fedledger", "run", config, "--out", folder / "run", "--workers", "1"]),
    )
    until((folder / "run/store/rounds/00511/record.json").exists)
    restart = time.monotonic() - started
    assert run.wait() == 0 and journal.stat().st_size > size
    early, late = (
        statistics.median(marks[it + 1][0] - marks[it][0] for it in range(at - 10, at + 10)) for at in (50, 500)
    )
    memory = marks[500][1] / marks[50][1]
    return f"round 500 over round 50: time {late / early:.2f}, memory {memory:.2f}; restart {restart:.1f} s"


if __name__ == "__main__":
    for measure in (updates, model, nodes, rounds):
        if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
            with tempfile.TemporaryDirectory() as temporary:
                print(measure(Path(temporary)), flush=True)
