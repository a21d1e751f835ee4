"""Whole rounds through `fedledger run`, with its chain and auditor, beside Flower, pfl and a bare loop with neither.

    python benchmarks/whole_rounds.py [device] [silo] [resnet]

`resnet` is meant for a GPU. Each side's code is in `rounds/`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import tomli_w
from peers import QUIET, peer_python, spread, timed
from rounds import workloads
from safetensors.torch import load_model

SIDES = Path(__file__).resolve().with_name("rounds")
# Ray gets a network with nothing but loopback.
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
PEERS = {
    "Flower": ("on_flower.py", "contiguous_format"),
    "pfl": ("on_pfl.py", "contiguous_format"),
    "Flower, channels-last": ("on_flower.py", "channels_last"),
    "pfl, channels-last": ("on_pfl.py", "channels_last"),
    "Bare loop, channels-last": ("bare.py", "channels_last"),
}


class Timing(NamedTuple):
    """`first` runs from launch to the end of round 1."""

    first: float
    rounds: list[float]
    accuracy: float
    upload: int | None


def peer(name, script, order):
    command, launched = [*ISOLATED, peer_python(), SIDES / script, name, order], time.time()
    done = subprocess.run(command, env=os.environ | QUIET | {"PYTHONPATH": str(SIDES)}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    said = json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"ends"')))
    ends = said["ends"]
    return Timing(ends[0] - launched, [b - a for a, b in pairwise(ends)], said["accuracy"], said.get("upload"))


def ours(name, aggregation, folder):
    """Each round also bears its share of what follows the last: the audit's end, the votes and the report."""
    workload, run = workloads.WORKLOADS[name], folder / "run"
    settings = {"task": str(SIDES / "task.py"), "nodes": workload.nodes, "nodes_per_round": workload.per_round}
    training = {"batch_size": workload.batch_size, "learning_rate": workload.learning_rate}
    folder.mkdir()
    (folder / "federation.toml").write_text(
        tomli_w.dumps(settings | {"rounds": workload.rounds, "training": training, "aggregation": aggregation})
    )
    os.environ["WORKLOAD"], launched = name, time.time()
    ends = watched(["fedledger", "run", folder / "federation.toml", "--out", run], run / "model.safetensors")[1:]
    ended, first = time.time(), ends[0] - launched
    fedledger("audit", "verify", run)
    verifying = time.time() - ended
    print(f"{name}, {aggregation or 'default'}: the run takes {ended - launched:.1f} s, and `audit verify` ", end="")
    print(f"{verifying:.2f} s, {(ended - launched) / verifying:.1f} times as fast", flush=True)
    model = workloads.network(workload.network)
    load_model(model, run / f"store/rounds/{workload.compared_at:05}/model.safetensors")
    rounds = [b - a + (ended - ends[-1]) / len(ends) for a, b in pairwise(ends)]
    return Timing(first, rounds, workloads.accuracy(model), next(run.glob("store/rounds/*/updates/*")).stat().st_size)


def watched(command, model):
    """Runs the command, and gives each time at which it wrote the model. It does so once a round is on chain."""
    times = {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            time.sleep(0.05)
            if model.exists():
                times[model.stat().st_mtime] = None
    if process.returncode:
        sys.exit(f"{command} failed")
    return list(times)


def fedledger(*arguments):
    subprocess.run(["fedledger", *arguments], check=True, capture_output=True)


def compare(name, folder):
    plain = ours(name, {"rule": "mean"}, folder / f"{name}-mean")
    timings = {"fedledger": plain, "fedledger, default defence": ours(name, {}, folder / f"{name}-default")}
    timings |= {side: peer(name, *how) for side, how in PEERS.items()}
    print(f"\n| `{name}`, {workloads.DEVICE} | A round, in s | Over ours | First round | Accuracy | Upload |")
    print("|---" * 6 + "|")
    for side, it in timings.items():
        ratio = statistics.median(it.rounds) / statistics.median(plain.rounds)
        cells = side, spread(it.rounds), f"{ratio:.2f}", f"{it.first:.1f}", f"{it.accuracy:.1%}", it.upload or ""
        print("", *cells, "", sep="|")
    print(flush=True)


def main(names):
    peer_python()
    print(f"`fedledger --help`: {spread(timed(lambda: fedledger('--help'), 9)[1])} s\n")
    with tempfile.TemporaryDirectory() as folder:
        for name in names or ("device", "silo", *["resnet"] * (workloads.DEVICE == "cuda")):
            compare(name, Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
