"""DeepSight: clusters of updates, judged by how few outputs their members move."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.rules.mean import ClippedMean
from fedledger.aggregator.screens.blocks import output_layer, unit
from fedledger.aggregator.screens.reweighting import Need, ReweightingScreen
from fedledger.aggregator.view import RoundView
from fedledger.protocol.layout import Array, Layout

if TYPE_CHECKING:
    from fedledger.training.validation import Validation


class DeepSight(ReweightingScreen, ClippedMean):
    """Leaves out clusters of updates in which a third or more move only a few outputs (Rieger 2022)."""

    needs_validation: ClassVar[bool] = True
    need: ClassVar[Need] = "inputs"

    multiple: float = Field(default=1.0, ge=0.01, le=1e6, description="use a multiple of the median norm, as 1.0")
    inputs: int = Field(default=128, ge=1, le=20_000, description="use the random inputs for each of three tries")

    def missing_requirement(self, layout: Layout, validation: "Validation | None") -> str | None:
        """What the task lacks of float inputs, class scores and a last layer with a bias."""
        layer = output_layer(layout)
        missing = super().missing_requirement(layout, validation)
        if missing or not validation:
            return missing
        return None if layer and len(layer[1]) == validation.classes else "a last layer with a bias for each class"

    def weigh(self, view: RoundView) -> Array:
        """Clusters the updates in three ways, and keeps the clusters in which under a third are suspect."""
        from fedledger.aggregator.screens.probing import probability_ratios

        updates, layer = view.updates, output_layer(view.updates.layout)
        assert layer
        biases = updates.at(layer[1])
        energies = (np.abs(biases) + np.abs(updates.at(layer[0].ravel())).reshape(*biases.shape, -1).sum(2)) ** 2
        energies = view.settled("energies", energies / energies.sum(1, keepdims=True).clip(1e-200))
        exceeding = (energies > max(0.01, 1 / biases.shape[1]) * energies.max(1, keepdims=True)).sum(1)
        models = map(view.model_of, range(len(updates)))
        ratios = probability_ratios(view.clean, view.model, models, self.inputs, view.random_seed("inputs"))
        directions = view.settled("directions", list(map(unit, biases)))
        # Near an output that the model all but rules out, a ratio is steady only as a logarithm.
        log_ratios = view.settled("ratios", ratios)
        by_ratios = np.mean([_apart(_clusters(np.exp(trial))) for trial in log_ratios], axis=0)
        disagreement = (by_ratios + _apart(_clusters(energies)) + _apart(_clusters(directions))) / 3
        clusters, suspect = _clusters(disagreement, "precomputed"), exceeding <= np.median(exceeding) / 2
        return np.array([3 * suspect[clusters == own].mean() < 1 for own in clusters])


def _clusters(rows: Array, metric: str = "euclidean") -> Array:
    """Each row's HDBSCAN cluster. A row that belongs to none is a cluster of its own."""
    from sklearn.cluster import HDBSCAN

    labels = HDBSCAN(2, 1, metric=metric, allow_single_cluster=True, copy=True).fit_predict(rows)
    return np.where(labels < 0, -1 - np.arange(len(labels)), labels)


def _apart(clusters: Array) -> Array:
    apart: Array = (clusters[:, None] != clusters).astype(float)
    return apart
