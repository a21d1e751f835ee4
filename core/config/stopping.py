"""The `[stopping]` table: when a run ends early, and which round's model is the best."""

import re
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field, model_validator

from fedledger.config.methods import Section

# Metrics whose names say which way is better. Any other needs a `goal`.
_LOWER_IS_BETTER = {"loss", "error", "mse", "rmse", "mae", "mape", "nll", "logloss", "perplexity", "brier"}
_HIGHER_IS_BETTER = {"accuracy", "acc", "auc", "auroc", "auprc", "f1", "dice", "iou", "precision", "recall", "r2"}


class Stopping(Section):
    """Early stopping. With this table, each round's record holds its model's metrics on the validation set."""

    patience: int | None = Field(default=None, ge=1, description="use a whole number of rounds, 1 or more")
    metric: str = Field(default="loss", description='name one of the task\'s metrics, such as "accuracy"')
    goal: Literal["min", "max"] | None = Field(default=None, description='use "min" or "max"')

    @model_validator(mode="after")
    def _directed(self) -> Self:
        if self._goal is None:
            raise ValueError(f'the name {self.metric!r} does not say which way is better, so set goal = "min" or "max"')
        return self

    def score(self, metrics: Mapping[str, float | None]) -> float | None:
        """The metric, signed so that more is better, or None if it is missing or not finite."""
        value = metrics.get(self.metric)
        if value is None:
            return None
        return -value if self._goal == "min" else value

    @property
    def _goal(self) -> str | None:
        words = set(re.split(r"[^a-z0-9]+", self.metric.lower()))
        if self.goal:
            return self.goal
        if words & _LOWER_IS_BETTER:
            return "min"
        return "max" if words & _HIGHER_IS_BETTER else None
