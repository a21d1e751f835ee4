"""Training a site's model on its own data alone, as the baseline for what it gains from the federation."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedledger.config.schema import Aggregation, Config
from fedledger.kernels.aggregate import Aggregate
from fedledger.kernels.model_step import next_model
from fedledger.protocol.abstention import Abstention, Cause
from fedledger.protocol.layout import Layout, Weights
from fedledger.training import features
from fedledger.training.site_state import TurnStart
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer

# They hide a site's data from others, or keep it close to others. A site that trains alone would use none.
_ONLY_FOR_SHARING = {"protections": [], "proximal": 0.0, "scaffold": False, "ditto": None}


def without_federation(config: Config) -> Config:
    """Returns the config that a site would use alone: the same loop, with no noise and no pull towards others."""
    training = config.terms.training.model_copy(update=_ONLY_FOR_SHARING | {"evaluate_only": False})
    terms = config.terms.model_copy(update={"training": training, "privacy": None, "aggregation": Aggregation()})
    return config.model_copy(update={"terms": terms})


class SoloTrainer:
    """Trains sites by themselves, each from the federation's starting model. `task` comes from `without_federation`."""

    def __init__(self, task: Task, layout: Layout, start: Weights, frozen: Weights) -> None:
        self._task = task
        self._layout = layout
        self._start = start
        self._frozen = frozen

    def model(self, index: int, data: Path | None, rounds: Iterable[int]) -> Weights:
        """Takes a site's turn in each of these rounds, each from the last one's result. Returns the whole model."""
        layout, weights, state, local_layers = self._layout, self._start, b"", Weights()
        trainer, moments = Trainer(self._task, layout, self._frozen), None
        for round in rounds:
            with trainer.carrying(TurnStart(state)) as turn:
                if layout.features and moments is None:
                    with self._task.user_code("describing dataset()"):
                        dataset = trainer.dataset(index, data, round)[1]
                        moments = features.moments(self._task, dataset, layout.features.shape)
                try:
                    update = trainer.train(index, data, round, weights, moments)
                except Abstention as abstention:
                    # The model fits this site's data already.
                    if abstention.cause is Cause.ZERO_GRADIENT:
                        continue
                    raise
            change = np.ldexp(update.values.astype(np.float64), layout.spread(update.exponents))
            weights = next_model(weights, Aggregate.nearest(layout, change))
            state, local_layers = turn.after.encode(), turn.after.local_layers
        return weights | self._frozen | local_layers
