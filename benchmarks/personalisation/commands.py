"""The CPU time of `gain`, `evaluate` and `fetch --personal`, on a small run and on two tenfold ones.

python benchmarks/personalisation/commands.py FASHION_MNIST
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import projects
from run import UNSCREENED, federate
from safetensors.numpy import load_file

SIZES = {"5 sites of 600 images, 10 rounds": (1, 10), "ten times the images": (10, 10), "100 rounds": (1, 100)}


def cpu_seconds(*arguments):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    subprocess.run(["fedledger", *map(str, arguments)], check=True, capture_output=True)
    return used() - before


def enlarge(folder, times):
    for path in [*folder.glob("train-*"), *folder.glob("holdout-*")]:
        arrays = load_file(path)
        projects.write(folder, path.stem, *(np.repeat(arrays[name], times, 0) for name in ("images", "labels")))


def main(fashion):
    for label, (times, rounds) in SIZES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary) / "project"
            head = projects.shifted_features(folder, Path(fashion), 0)
            enlarge(folder, times)
            settings = f'rounds = {rounds}\ntraining.local_layers = ["BatchNorm*"]\n{UNSCREENED}'
            run, config, _ = federate(folder, "run", head + settings)
            own = folder / "own.safetensors"
            fetch = cpu_seconds("fetch", run.folder, "--personal", "--node", 0, "--out", own)
            evaluate = cpu_seconds("evaluate", config.path, own)
            gain = cpu_seconds("gain", run.folder, "--config", config.path)
            print(f"{label}: gain {gain:.1f} s, evaluate {evaluate:.1f} s, fetch --personal {fetch:.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
