"""What the default defence adds to the time of `fedledger run` on `silo`, from launch to the end of the audit.

python benchmarks/screen_cost/run.py [ROUNDS]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tomli_w

from fedledger.auditor.queries import Queries
from fedledger.auditor.target import Target

RUNS = {"plain mean": ({"rule": "mean"}, 0), "default": ({}, 0), "default, four backdoor nodes": ({}, 4)}


def main(rounds=30):
    seconds = []
    for name, (aggregation, backdoors) in RUNS.items():
        settings = {"task": str(Path(__file__).resolve().with_name("task.py")), "nodes": 20, "rounds": int(rounds)}
        settings |= {"training": {"batch_size": 64, "learning_rate": 0.05}, "aggregation": aggregation}
        with tempfile.TemporaryDirectory() as folder:
            (config := Path(folder, "federation.toml")).write_text(
                tomli_w.dumps(settings | {"params": {"backdoors": backdoors}})
            )
            started = time.perf_counter()
            subprocess.run(["fedledger", "run", config, "--out", f"{folder}/run"], check=True, capture_output=True)
            seconds.append(time.perf_counter() - started)
            queries = Queries(Target.named(f"{folder}/run"))
            penalised = {node["index"]: node["penalties"][0]["round"] for node in queries.nodes() if node["penalties"]}
            gas = max(row["gas"] for row in queries.rounds()) // 20
        print(f"{name}: {seconds[-1]:.1f} s, x {seconds[-1] / seconds[0]:.2f}; penalised {penalised}; {gas} gas each")


if __name__ == "__main__":
    main(*sys.argv[1:])
