"""Local privacy at epsilon 8 with nothing tuned, beside the best setting of a small search.

    python benchmarks/untuned/compare.py OUT HEART [NAME ...]

HEART holds the hospitals example's files. With no NAME it runs the four reported tasks. The rule was fitted on other
tasks, with seeds from 100; `tasks.TUNING` names some. The nodes' updates are averaged in this process. It resumes.

The search tries each setting once. Its two best are then run on the same new seeds as the untuned one, and the higher
mean counts.
"""

import json
import math
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import tomli_w
from tasks import REPORTED, TUNING

from fedledger.config.schema import Config
from fedledger.protocol.layout import apply_delta
from fedledger.training import state_dict
from fedledger.training.evaluation import Evaluator
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer

SEARCH = [
    {"learning_rate": rate, "batch_size": size, "epochs": epochs}
    for size, epochs in ((32, 1), (64, 3), (256, 6))
    for rate in (0.1, 0.3, 1.0, 2.0, 4.0)
]
SEEDS = range(1, 6)
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")


def train(name, heart, training, seed):
    """The last model's score on the test set."""
    workload = (REPORTED | TUNING)[name]
    config = {"task": "task.py", "nodes": workload.nodes, "rounds": workload.rounds, "training": training}
    config |= {"seed": seed + 100 * (name in TUNING), "privacy": {"mode": "local", "epsilon": 8.0}}
    with tempfile.TemporaryDirectory() as folder:
        if name == "hospitals":
            Path(folder, "data").symlink_to(heart.resolve())
            config["sites"] = [{"name": site, "data": f"data/{site}.csv"} for site in HOSPITALS]
        Path(folder, "task.py").write_text(workload.code)
        Path(folder, "federation.toml").write_text(tomli_w.dumps(config))
        task = Task(Config.load(Path(folder, "federation.toml")))
        layout, weights, frozen = state_dict.split(task.model())
        trainer = Trainer(task, layout, frozen)
        for round in range(1, workload.rounds + 1):
            turns = [
                trainer.turn(node, task.config.data_of(node), round, weights, None) for node in range(workload.nodes)
            ]
            weights = apply_delta(layout, weights, np.mean([update.parameters(layout) for update, _ in turns], 0))
        *_, score = Evaluator(task, frozen).metrics(weights).values()
        return score


def compare(name, heart, results):
    known = json.loads(results.read_text()) if results.exists() else {}

    def score(training, seed):
        key = json.dumps([training, seed])
        if key not in known:
            known[key] = train(name, heart, training, seed)
            results.write_text(json.dumps(known, indent=0))
        return 100 * known[key]

    def summary(training):
        scores = [score(training, seed) for seed in SEEDS]
        return statistics.fmean(scores), statistics.stdev(scores) / math.sqrt(len(scores))

    untuned = summary({})
    finalists = sorted(SEARCH, key=lambda training: score(training, 0))[-2:]
    best = max(finalists, key=summary)
    print("{}: untuned {:.1f} ± {:.1f}, searched {:.1f} ± {:.1f} with {}".format(name, *untuned, *summary(best), best))


def main(out, heart, *names):
    Path(out).mkdir(parents=True, exist_ok=True)
    for name in names or REPORTED:
        compare(name, Path(heart), Path(out, f"{name}.json"))


if __name__ == "__main__":
    main(*sys.argv[1:])
