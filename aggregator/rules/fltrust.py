"""FLTrust: trust from the server's own training."""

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


class FlTrust(ReweightingScreen, Rule):
    """Weighs updates by their cosine with one trained on the validation set, at that one's length (Cao 2021)."""

    kernel: ClassVar[Kernel] = Kernel.CUSTOM
    needs_validation: ClassVar[bool] = True

    examples: int = Field(default=512, ge=1, description="use the most validation examples to train on, such as 100")
    passes: int = Field(default=1, ge=1, le=1000, description="use the passes that give about a node's steps")

    def measure(self, view: RoundView) -> ScreenScores:
        updates, seed = view.updates, view.random_seed("root")
        root = view.clean.sample(self.examples, 0)
        root.indices = list(root.indices) * self.passes
        own = view.clean.train_on_validation(updates.layout, view.model, root, view.round, seed)
        pace = max(float(np.linalg.norm(own.astype(np.float64))), 2.0**-60)
        products = products_with(updates, Update.of_parameters(updates.layout, own))
        cosines = products / [pace * (length(norm) or 1) for norm in squared_norms(updates)]
        scores = dict(zip(updates.nodes, map(fixed, cosines), strict=True))
        return ScreenScores(scores=scores, figures={"log2 of the pace": fixed(math.log2(pace))})

    def plan(self, updates: Updates, weights: list[int], measured: ScreenScores | None) -> AggregationPlan:
        """The parameter holds the pace, in 256ths of a doubling from the least."""
        assert measured
        pace = measured.figures.get("log2 of the pace", 0) * _STEPS // ONE - _LEAST * _STEPS
        return super().plan(updates, weights, None).model_copy(update={"parameter": min(max(pace, 0), 2**15)})

    def change(self, view: RoundView, recipe: AggregationPlan) -> Array:
        # Decimal's powers are the same on every machine, and those of floats are not.
        pace = float(2 ** (Decimal(recipe.parameter) / _STEPS + _LEAST))
        lengths = np.array([length(norm) or math.inf for norm in squared_norms(view.updates)])
        return linear_combination(view.updates, pace / lengths * recipe.weights / sum(recipe.weights))

    def fewest_nodes(self) -> int:
        return 1
