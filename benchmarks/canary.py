"""A lower bound on epsilon, at 95% confidence, from trying to tell runs with a canary from runs without.

    python benchmarks/canary.py [TRIALS]

Each trial is one private round at epsilon 1 on a model of 4 parameters, through the product's own clipping and noise.
The canary is far over the clip norm. The threshold is fixed beforehand, on runs that are not counted.
"""

import math
import secrets
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from scipy.stats import beta

from fedledger.config.schema import Config
from fedledger.kernels.aggregate import noisy_mean, private_clips
from fedledger.privacy import dp_sgd
from fedledger.privacy.accounting import CentralDpMechanism
from fedledger.protocol.update import Update, Updates
from fedledger.training import state_dict
from fedledger.training.task import Task
from fedledger.training.trainer import Node, Trainer

DELTA = 1e-5
TASK = """
import torch
def model(): return torch.nn.Linear(4, 1, bias=False)
def dataset(node): pass
def loss(outputs, targets): return -outputs.mean()
"""


def task_for(folder, mode):
    (folder / "task.py").write_text(TASK)
    settings = 'task = "task.py"\nnodes = 2\nrounds = 1\n[training]\nbatch_size = 3\nlearning_rate = 0.03\n'
    settings += f'[privacy]\nmode = "{mode}"\nepsilon = 1.0'
    (folder / "federation.toml").write_text(settings)
    return Task(Config.load(folder / "federation.toml"))


def central(task, share):
    layout = state_dict.split(task.model())[0]
    true = CentralDpMechanism.for_terms(task.terms, np.ones(4))
    mechanism = true.model_copy(update={"sigma": round(true.sigma * share)})

    def trial(present):
        rows = np.array([[0, 1, 0, 0], [100 * present, 0, 0, 0]], np.float32)
        updates = Updates.stack(layout, {node: Update.quantise(layout, row) for node, row in enumerate(rows)})
        return noisy_mean(updates, private_clips(updates, mechanism), mechanism, secrets.token_bytes(32)).floats()[0]

    return trial


def local(task, share):
    """Two steps, each on a Poisson sample of three records in four. A record's gradient is its input."""
    layout, weights, frozen = state_dict.split(task.model())
    trainer, true = Trainer(task, layout, frozen), dp_sgd.noise_multiplier

    def trial(present):
        inputs = torch.diag(torch.tensor([100.0 * present, 1, 1, 1]))
        with patch.object(dp_sgd, "noise_multiplier", lambda *settings: share * true(*settings)):
            dataset = torch.utils.data.TensorDataset(inputs, torch.zeros(4))
            return trainer.fit(Node(task, 0, None, 1), dataset, weights).parameters(layout)[0]

    return trial


def lower_bound(trial, trials):
    """From Clopper-Pearson bounds on both error rates, at 2.5% each."""
    threshold = np.quantile([trial(False) for _ in range(500)], 0.85)
    true, false = (sum(trial(present) > threshold for _ in range(trials)) for present in (True, False))
    return math.log((beta.ppf(0.025, true, trials - true + 1) - DELTA) / beta.ppf(0.975, false + 1, trials - false))


def main(trials=5000):
    for mode in (central, local):
        with tempfile.TemporaryDirectory() as folder:
            task = task_for(Path(folder), mode.__name__)
            full, tenth = (lower_bound(mode(task, share), int(trials)) for share in (1, 0.1))
        print(f"{mode.__name__}: epsilon is at least {full:.2f}; with a tenth of the noise, at least {tenth:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
