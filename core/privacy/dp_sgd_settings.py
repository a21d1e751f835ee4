"""Chooses DP-SGD's rate, batch size and epochs where the config gives no rate.

They follow from the terms, the task's untrained model and the node's number of records, all of which are public, so
choosing costs no privacy. `benchmarks/untuned_privacy.py` compares the choice with a search.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor, nn

from fedledger.config.schema import Training
from fedledger.privacy.local_protection import local_protection_for
from fedledger.training.local_loop import rate_share
from fedledger.training.task import Task

_BATCHES_AN_EPOCH = 8
_LARGEST_BATCH = 256
# Over the whole run a node makes this many passes, or as many as take it through this many examples.
_PASSES = 60
_EXAMPLES = 150_000
# The noise that the whole run leaves in a weight, as a multiple of the typical starting weight, and its limits.
_NOISE_IN_FRESH_WEIGHTS = 4.0
_NOISE_IN_PRETRAINED_WEIGHTS = 0.4
_TYPICAL_WEIGHT = (0.01, 0.0625)
# The most that rate times clip norm may be. A node with many records would otherwise take unstable steps.
_LARGEST_STEP = 3.5


@dataclass(frozen=True)
class Settings:
    """One node's settings for DP-SGD.

    `shares` holds, for each parameter that is to move more slowly, its share of the rate.
    """

    training: Training
    shares: dict[str, float]


def clip_norm(task: Task) -> float:
    """The bound on one record's gradient."""
    return local_protection_for(task.terms).clip_norm


def steps_of(training: Training, records: int) -> int:
    """The steps of one turn."""
    return training.epochs * math.ceil(records / training.batch_size)


def settings_for(task: Task, records: int, multiplier_for: Callable[[float, int], float]) -> Settings:
    """A node's settings. `multiplier_for` gives the noise multiplier for a sampling rate and a turn's steps.

    A config with a rate, or a task with an optimiser, is taken as it is. Otherwise each key that the config leaves
    out is chosen, and the rate is the largest at which the whole run's noise stays at a size that a model can bear.
    """
    terms, given = task.terms, task.terms.training
    if "learning_rate" in given.model_fields_set or task.has("optimizer"):
        return Settings(given.model_copy(update={"batch_size": min(given.batch_size, records)}), {})
    chosen = {
        "batch_size": min(math.ceil(records / _BATCHES_AN_EPOCH), _LARGEST_BATCH),
        "epochs": math.ceil(min(_PASSES, _EXAMPLES / records) / terms.rounds),
        "schedule": "linear",
    }
    training = given.model_copy(update={key: chosen[key] for key in chosen.keys() - given.model_fields_set})
    training = training.model_copy(update={"batch_size": min(training.batch_size, records)})

    steps = steps_of(training, records)
    noise_a_step = multiplier_for(training.batch_size / records, steps) / training.batch_size
    squared_shares = sum(rate_share(training, round, terms.rounds) ** 2 for round in range(1, terms.rounds + 1))
    noise_of_the_run = noise_a_step * math.sqrt(steps * squared_shares / terms.round_size)
    typical, pretrained = _starting_weights(task)
    fresh_step, pretrained_step = (
        min(bearable * typical / noise_of_the_run if noise_of_the_run else math.inf, _LARGEST_STEP)
        for bearable in (_NOISE_IN_FRESH_WEIGHTS, _NOISE_IN_PRETRAINED_WEIGHTS)
    )
    rate = fresh_step * (1 - training.momentum) / clip_norm(task)
    shares = dict.fromkeys(pretrained, pretrained_step / fresh_step)
    return Settings(training.model_copy(update={"learning_rate": rate}), shares)


@lru_cache(maxsize=1)
def _starting_weights(task: Task) -> tuple[float, list[str]]:
    """The typical size of a weight that trains, and the names of the parameters that were not drawn at random."""
    first = _trained(task.model())
    # The generators have moved on, so this model differs from the first wherever that was drawn at random.
    second = _trained(task.call("model"))
    varied = {name: weights for name, weights in first.items() if weights.min() != weights.max()}
    pretrained = [name for name, weights in varied.items() if task.config.start_from or weights.equal(second[name])]
    sizes = torch.cat([weights.flatten().abs() for weights in varied.values()] or [torch.ones(1)])
    return float(sizes.median().clamp(*_TYPICAL_WEIGHT)), pretrained


def _trained(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: parameter.detach().float()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter.numel()
    }
