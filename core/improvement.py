"""Whether a run's model ended better than it started, by the task's own test metrics."""

import re
from collections.abc import Mapping

Figures = Mapping[str, float | None]

_LOWER_IS_BETTER = {"loss", "error", "mse", "rmse", "mae", "mape", "nll", "perplexity", "brier", "wer", "cer"}
_HIGHER_IS_BETTER = {"accuracy", "acc", "auc", "auroc", "auprc", "ap", "f1", "dice", "iou", "precision", "recall", "r2"}
# A model that has learnt nothing still moves by chance. These shares of the way to the best value are taken as chance.
_LEAST_FALL = 0.01
_LEAST_RISE = 0.1


def improved(start: Figures, end: Figures) -> bool | None:
    """Whether any metric is clearly better. None if no metric has both values and a name that says which way is up."""
    judged = [_improved(name, before, end[name]) for name, before in start.items() if name in end]
    known = [it for it in judged if it is not None]
    return any(known) if known else None


def in_words(start: Figures, end: Figures) -> str:
    """As in `loss 0.31 (from 2.3), accuracy 0.91 (from 0.1)`."""
    return ", ".join(
        f"{name} {_figure(value)}" + (f" (from {_figure(start[name])})" if name in start else "")
        for name, value in end.items()
    )


def _figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"


def _improved(name: str, before: float | None, after: float | None) -> bool | None:
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    if before is None or not words & (_LOWER_IS_BETTER | _HIGHER_IS_BETTER):
        return None
    if after is None:
        return False
    if words & _LOWER_IS_BETTER:
        return before - after > _LEAST_FALL * abs(before)
    best = 1 if max(before, after) <= 1 else 100
    return after - before > _LEAST_RISE * abs(best - before)
