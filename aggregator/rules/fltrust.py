"""FLTrust: Byzantine-robust aggregation that trusts updates as far as they agree with the server's own."""

import math
from decimal import Decimal
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.screens.reweighting import ReweightingScreen
from fedledger.aggregator.view import RoundView
from fedledger.kernels.aggregate import linear_combination
from fedledger.kernels.clipping import length, squared_norms
from fedledger.kernels.gram import products_with
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import ONE, AggregationPlan, Kernel, ScreenScores, fixed
from fedledger.protocol.update import Update, Updates

_STEPS = 256
_LEAST = -64
# The name under which runs store the figure.
_LOG_ROOT_NORM = "log2 of the pace"


class FlTrust(ReweightingScreen, Rule):
    """Weighs updates by their cosine with one trained on the validation set, at that one's length (Cao 2021)."""

    kernel: ClassVar[Kernel] = Kernel.CUSTOM
    needs_validation: ClassVar[bool] = True

    examples: int = Field(default=512, ge=1, description="use the most validation examples to train on, such as 100")
    passes: int = Field(default=1, ge=1, le=1000, description="use the passes that give about a node's steps")

    def measure(self, view: RoundView) -> ScreenScores:
        """Trains a root update on the validation set, and scores each update by its cosine with that."""
        updates, seed = view.updates, view.random_seed("root")
        root = view.clean.sample(self.examples, 0)
        root.indices = list(root.indices) * self.passes
        own = view.clean.train_on_validation(updates.layout, view.model, root, view.round, seed)
        root_norm = max(float(np.linalg.norm(own.astype(np.float64))), 2.0**-60)
        products = products_with(updates, Update.of_parameters(updates.layout, own))
        cosines = products / [root_norm * (length(norm) or 1) for norm in squared_norms(updates)]
        scores = dict(zip(updates.nodes, map(fixed, cosines), strict=True))
        return ScreenScores(scores=scores, figures={_LOG_ROOT_NORM: fixed(math.log2(root_norm))})

    def plan(self, updates: Updates, weights: list[int], measured: ScreenScores | None) -> AggregationPlan:
        """Adds the root update's norm to the plan, as its parameter, in 256ths of a doubling from the least."""
        assert measured
        log_norm = measured.figures.get(_LOG_ROOT_NORM, 0) * _STEPS // ONE - _LEAST * _STEPS
        return super().plan(updates, weights, None).model_copy(update={"parameter": min(max(log_norm, 0), 2**15)})

    def change(self, view: RoundView, plan: AggregationPlan) -> Array:
        """The weighted mean of the updates, each scaled to the root update's norm."""
        # Decimal's powers are the same on every machine, and those of floats are not.
        root_norm = float(2 ** (Decimal(plan.parameter) / _STEPS + _LEAST))
        lengths = np.array([length(norm) or math.inf for norm in squared_norms(view.updates)])
        return linear_combination(view.updates, root_norm / lengths * plan.weights / sum(plan.weights))

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: one, since no majority is involved."""
        return 1
