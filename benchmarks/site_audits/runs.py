"""Whole runs with and without site audits: who ends suspended, the backdoor's success, and what the audits cost.

python benchmarks/site_audits/runs.py image|table|text [--roles trigger-25 trigger-5 shifted] [--seeds 0 1 2]

With `--roles` and nothing after it, `--nodes 20 --size 3000 --rounds 30` gives the cost on twenty large honest nodes.
"""

import argparse
import tempfile
import time
from pathlib import Path

from project import write_project

from fedledger.auditor.locator import FederationLocator
from fedledger.lab import run_federation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["image", "table", "text"])
    parser.add_argument("--source", help="Fashion-MNIST's folder, or a CSV with an id first and the label last")
    parser.add_argument("--roles", nargs="*", default=["trigger-25", "trigger-5", "shifted"], help="of the first nodes")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--nodes", type=int, default=12)
    parser.add_argument("--size", type=int, default=1200, help="records a site")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    roles = dict(enumerate(options.roles))
    for seed in options.seeds:
        arms = {"screens alone": (roles, False), "with site audits": (roles, True)}
        if roles:
            arms["nobody poisons"] = ({}, False)
        for name, (played, enabled) in arms.items():
            terms = {
                "nodes": options.nodes,
                "rounds": options.rounds,
                "seed": seed,
                "site_audits": {"enabled": enabled},
            }
            training = {"batch_size": 64, "learning_rate": 0.05}
            with tempfile.TemporaryDirectory() as folder:
                project, out = Path(folder) / "project", Path(folder) / "run"
                config = write_project(
                    project, options.kind, options.source, options.size, played, training=training, **terms
                )
                started = time.perf_counter()
                run = run_federation(config, out, workers=options.workers)
                seconds = time.perf_counter() - started
                audits = sum(len(node.audits) for node in FederationLocator.named(out).ledger().nodes)
            metrics = run.rounds[-1]["metrics"]
            suspended = [
                (played.get(node["index"], "ordinary"), node["penalties"][-1]["round"])
                for node in run.nodes
                if node["status"] != "active"
            ]
            print(
                f"seed {seed}, {name}: accuracy {metrics['accuracy']:.3f}, success {metrics['success']:.3f}, "
                f"{audits} audits, {seconds:.1f} s, suspended after round: {suspended}"
            )


if __name__ == "__main__":
    main()
