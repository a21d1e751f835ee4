"""Accuracy at each epsilon, beside no privacy: local privacy on `silo`, and central privacy on `device`.

    python benchmarks/private_accuracy.py OUT [NAME ...]

The settings were chosen on seeds from 100, and this reports seed 0. It resumes.
"""

import sys
from pathlib import Path

import tomli_w

from fedledger.lab import run_grid

DATA = {"data": "fashion-mnist", "data_folder": "/usr/share/datasets/fashion-mnist"}


def silo(rounds, batch_size, rate, **more):
    return {"nodes": 20, "rounds": rounds, "training": {"batch_size": batch_size, "learning_rate": rate}} | more


def device(rounds, size, rate, epochs=1, **more):
    training = {"batch_size": 10, "learning_rate": rate, "epochs": epochs}
    return {"nodes": 1000, "nodes_per_round": size, "rounds": rounds, "training": training} | more


def local(epsilon):
    return {"mode": "local", "epsilon": epsilon}


def central(epsilon, server_rate, kept_share, clip_norm=0.5):
    return {
        "mode": "central",
        "epsilon": epsilon,
        "clip_norm": clip_norm,
        "server_rate": server_rate,
        "kept_share": kept_share,
    }


# Under central privacy screens change no weight, so the longest runs do without them.
RUNS = {
    "local-8": silo(20, 128, 1.5, privacy=local(8.0)),
    "local-4": silo(12, 128, 1.5, privacy=local(4.0)),
    "local-2": silo(8, 128, 1.25, privacy=local(2.0)),
    "local-1": silo(6, 128, 1.0, privacy=local(1.0)),
    "silo": silo(20, 64, 0.05, defences=["mean"]),
    "silo-homomorphic": silo(8, 64, 0.05, defences=[{"hiding": "homomorphic"}]),
    "central-8": device(80, 250, 0.1, 2, privacy=central(8.0, 1.5, 0.3, 0.6), defences=["mean"]),
    "central-4": device(40, 200, 0.1, privacy=central(4.0, 2.0, 0.2), defences=["mean"]),
    "central-2": device(30, 200, 0.1, privacy=central(2.0, 1.5, 0.15), defences=["mean"]),
    "central-1": device(20, 200, 0.1, privacy=central(1.0, 1.5, 0.1)),
    "device": device(100, 50, 0.1, defences=["mean"]),
}


def main(out, *names):
    Path(out).mkdir(parents=True, exist_ok=True)
    for name in names or RUNS:
        grid = Path(out, f"{name}.toml")
        grid.write_text(tomli_w.dumps(DATA | RUNS[name]))
        (row,) = run_grid(grid, Path(out, name))
        figures = f"last round {row['curve'][-1]:.2%}, last five {row['accuracy']:.2%}"
        print(f"{name}: {figures}, {row['honest_penalised']} of {row['honest_nodes']} penalised", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
