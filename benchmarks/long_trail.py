"""Each query, and the report, on a trail of 100,000 commitments.

    python benchmarks/long_trail.py FOLDER [NODES PER_ROUND]

The run is made in FOLDER, which takes minutes. Naming it again times the same run.
"""

import subprocess
import sys
from pathlib import Path

from peers import spread, timed

TASK = """
import torch

def model():
    return torch.nn.Linear(4, 2)

def dataset(node):
    inputs = torch.randn(8, 4)
    return torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())
"""


def main(folder, nodes=1000, per_round=50):
    (folder := Path(folder)).mkdir(exist_ok=True)
    run, rounds = folder / "run", 10**5 // int(per_round)
    settings = f"nodes = {nodes}\nnodes_per_round = {per_round}\nrounds = {rounds}"
    if not (run / "report.html").exists():
        (folder / "task.py").write_text(TASK)
        (folder / "federation.toml").write_text(f'task = "task.py"\n{settings}\n[aggregation]\nrule = "mean"')
        subprocess.run(["fedledger", "run", folder / "federation.toml", "--out", run], check=True)
    print(f"report.html: {(run / 'report.html').stat().st_size / 1e6:.1f} MB")
    for name, *more in (["rounds"], ["round", "7"], ["nodes"], ["node", "7"], ["model", run / "model.safetensors"]):
        command = ["fedledger", "audit", name, run, *more]
        seconds = timed(lambda command=command: subprocess.run(command, check=True, capture_output=True), 5)[1]
        print(f"audit {name}: {spread(seconds)} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
