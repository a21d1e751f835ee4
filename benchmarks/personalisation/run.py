"""FedBN, Ditto, SCAFFOLD and exact LoRA averaging, each beside plain FedAvg, with the default screens on.

    python benchmarks/personalisation/run.py FASHION_MNIST [--seeds 0 1 2] [--only fedbn scaffold lora]

FASHION_MNIST holds the data set's four IDX files. Every run is a whole federation with its chain and its audit.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import projects

from fedledger.auditor.locator import FederationLocator
from fedledger.config.schema import Config
from fedledger.lab.attacks.attack import AttackerSet
from fedledger.lab.attacks.benign import Ordinary
from fedledger.lab.grid.in_process_backend import InProcessBackend
from fedledger.node.results import compare_with_alone
from fedledger.protocol.layout import apply_delta
from fedledger.reporting.progress import silent
from fedledger.simulation.run import run_on
from fedledger.storage.run_directory import RunDirectory
from fedledger.training.task import Task

ROUNDS = 20
UNSCREENED = '[aggregation]\nrule = "mean"'


def federate(folder, name, text):
    """Runs a federation in this process. Returns the run, its config and its store."""
    path = folder / f"{name}.toml"
    path.write_text(text)
    config = Config.load(path)
    run = run_on(
        InProcessBackend(Ordinary(), AttackerSet(Task(config), 0)), config, RunDirectory(folder / name), silent
    )
    locator = FederationLocator.named(run.folder)
    return run, config, locator.required_store(locator.ledger())


def report(label, seed, run, store, figures):
    turns = len(run.rounds) * len(run.nodes)
    left_out = turns - sum(len(row["included"]) for row in run.rounds)
    strikes = sum(len(node.strikes) for node in store.ledger.nodes)
    penalised = sum(bool(node["penalties"]) for node in run.nodes)
    print(
        f"{label}, seed {seed}: {figures}; verified {run.verdict.verified}, {penalised} penalised, {strikes} strikes, "
        f"{left_out} of {turns} updates left out",
        flush=True,
    )


def holdout_accuracies(run, config, store):
    """Each model's accuracy at each site."""
    results = compare_with_alone(config, store, run.folder / "private", dict.fromkeys(range(len(run.nodes))))
    return {model: [result.metrics[model]["accuracy"] for result in results] for model in results[0].metrics}


def beside(own, shared):
    better = sum(first > second for first, second in zip(own, shared, strict=True))
    return f"{statistics.fmean(own):.1%} against {statistics.fmean(shared):.1%}, better at {better} of {len(own)} sites"


def fedbn_and_ditto(folder, fashion, seed):
    """The shared model to beat is the better one of FedAvg's with the default screens and with none."""
    head = projects.shifted_features(folder, fashion, seed) + f"rounds = {ROUNDS}\n[training]\nlearning_rate = 0.05\n"
    unscreened = holdout_accuracies(*federate(folder, "mean", head + UNSCREENED))
    # Ditto changes no update, so its run gives FedAvg's shared model as well.
    run, config, store = federate(folder, "ditto", head + "ditto = 1.0")
    found = holdout_accuracies(run, config, store)
    shared = max(found["together"], unscreened["together"], key=sum)
    means = [statistics.fmean(accuracies) for accuracies in (found["together"], unscreened["together"], found["alone"])]
    print("FedAvg, seed {}: {:.1%}, and {:.1%} with no screens; each site alone {:.1%}".format(seed, *means))
    report("Ditto", seed, run, store, beside(found["personal"], shared))
    run, config, store = federate(folder, "fedbn", head + 'local_layers = ["BatchNorm*"]')
    report("FedBN", seed, run, store, beside(holdout_accuracies(run, config, store)["together"], shared))


def scaffold(folder, fashion, seed):
    head = projects.skewed_labels(folder, fashion, seed) + f"rounds = {ROUNDS}\n[training]\nepochs = 5\n"
    for label, setting in (("FedAvg", ""), ("FedAvg with no screens", UNSCREENED), ("SCAFFOLD", "scaffold = true")):
        run, _, store = federate(folder, label, head + setting)
        report(label, seed, run, store, f"{run.rounds[-1]['metrics']['accuracy']:.1%}")


def merged(weights):
    """What the adapters add to the frozen weights, as one vector."""
    products = [weights[f"{layer}.lora_B.weight"].astype(float) @ weights[f"{layer}.lora_A.weight"] for layer in (1, 3)]
    return np.concatenate([product.ravel() for product in products])


def lora(folder, fashion, seed):
    head = projects.shifted_features(folder, fashion, seed, "adapted") + "rounds = 3\n[training]\nepochs = 2\n"
    for label, setting in (("LoRA", ""), ("Exact LoRA", "exact_lora = true")):
        run, _, store = federate(folder, label, head + setting)
        layout, errors = store.agreement.layout, []
        for round in (1, 2, 3):
            before = store.model(round - 1) | store.frozen
            sites = [apply_delta(layout, before, store.update(round, node).parameters(layout)) for node in range(5)]
            mean = np.mean([merged(site) for site in sites], 0)
            error = merged(store.model(round) | store.frozen) - mean
            errors.append(np.linalg.norm(error) / np.linalg.norm(mean - merged(before)))
        report(label, seed, run, store, f"the merged weights miss the sites' mean by {max(errors):.1e} of the step")


MEASUREMENTS = {"fedbn": fedbn_and_ditto, "scaffold": scaffold, "lora": lora}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", choices=MEASUREMENTS, nargs="+", default=list(MEASUREMENTS))
    arguments = parser.parse_args()
    for name in arguments.only:
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as temporary:
                MEASUREMENTS[name](Path(temporary) / "project", arguments.fashion, seed)


if __name__ == "__main__":
    main()
