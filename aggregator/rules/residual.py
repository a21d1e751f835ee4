"""Residual-based reweighting: a repeated-median line through each coordinate's sorted values."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.view import RoundView
from fedledger.kernels.aggregate import weighted_mean
from fedledger.kernels.ordered import total
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import AggregationPlan, Kernel

_VALUES_AT_ONCE = 2**18


class Residual(Rule):
    """Weighs updates by how near they lie to each coordinate's robust line, and mends far values (Fu 2019)."""

    kernel: ClassVar[Kernel] = Kernel.CUSTOM
    most_nodes: ClassVar[int] = 200

    width: float = Field(default=2.0, gt=0, description="use the paper's lambda, such as 2.0")
    floor: float = Field(default=0.1, ge=0, le=1, description="use the confidence under which a value is replaced")

    def change(self, view: RoundView, plan: AggregationPlan) -> Array:
        """The mean of the corrected updates, weighted by the confidence in their values."""
        updates = view.updates.rows(plan.counted)
        if len(updates) < self.fewest_nodes():
            return weighted_mean(view.updates, plan)
        values, scores = updates.floats.T.copy(), np.zeros(len(updates))
        for block in np.array_split(values, 1 + values.size * len(updates) // _VALUES_AT_ONCE):
            confidence = self._correct(block).astype(np.float64)
            centred = confidence - total(confidence)[:, None] / len(updates)
            scores += total(confidence.T * np.sqrt(total(centred * centred)))
        shares = scores * scores if scores.any() else np.ones(len(updates))
        return total(values * (shares / total(shares)))

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: three, to fit a line and have a residual."""
        return 3

    def _correct(self, block: Array) -> Array:
        """Gives the confidence in each value, and replaces those that have too little."""
        count, order = block.shape[1], np.argsort(block, kind="stable")
        ranked, ranks = np.take_along_axis(block, order, 1), np.arange(count, dtype=np.float32) - (count - 1) / 2
        gaps = ranks - ranks[:, None] + np.eye(count, dtype=np.float32)
        # A value's slope to itself is zero, and so sorts first.
        slope = _median(_median((ranked[:, None] - ranked[:, :, None]) / gaps, skipped=1))
        line = _median(ranked)[:, None] + slope[:, None] * ranks
        residuals = np.abs(ranked - line)
        scale = 1.4826 * (1 + 5 / (count - 1)) * _median(residuals, skipped=1) + 1e-7
        leverage = 1 / count + ranks * ranks / total(ranks * ranks)
        reach = self.width * np.sqrt(2 / count * (1 - leverage)) * scale[:, None]
        confidence = np.empty_like(block)
        trust = reach / np.maximum(residuals, reach)
        np.put_along_axis(confidence, order, trust, 1)
        np.put_along_axis(block, order, np.where(trust < self.floor, line, ranked), 1)
        return confidence


def _median(values: Array, skipped: int = 0) -> Array:
    """The median along the last axis, without the `skipped` lowest values.

    numpy sorts short rows far faster than it partitions them.
    """
    ranked = np.sort(values)[..., skipped:]
    found: Array = (ranked[..., (ranked.shape[-1] - 1) // 2] + ranked[..., ranked.shape[-1] // 2]) / 2
    return found
