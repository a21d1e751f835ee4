"""FLAME: clustering, clipping and noise."""

import numpy as np
from pydantic import Field

from fedledger.aggregator.rules.weak_dp import WeakDp
from fedledger.aggregator.screens.reweighting import ReweightingScreen
from fedledger.aggregator.view import RoundView
from fedledger.kernels.gram import inner_products, products_and_square
from fedledger.protocol.layout import Array, parameters_of


class Flame(ReweightingScreen, WeakDp):
    """FLAME, or FLGUARD: the majority cluster of local models, clipped at the median norm and noised (Nguyen 2022)."""

    bound: float = Field(default=1.0, ge=1e-9, le=1e9, description="use a multiple of the median norm, such as 1.0")
    noise: float = Field(default=0.001, ge=0, le=1e9, description="use a share of the median norm, such as 0.001")
    relative: bool = Field(default=True, description="use true to count bound and noise in median norms")

    def weigh(self, view: RoundView) -> Array:
        """Keeps the majority cluster of the local models, by cosine distance."""
        from sklearn.cluster import HDBSCAN

        updates, layout = view.updates, view.updates.layout
        start = np.nan_to_num(parameters_of(layout, view.model)).clip(-1e23, 1e23)
        along, own = products_and_square(updates, start)
        gram = inner_products(updates) + (along[:, None] + along) + own
        norms = np.sqrt(np.maximum(gram.diagonal(), 1e-100))
        distances = np.maximum(1 - gram / (norms[:, None] * norms), 0) * (1 - np.eye(len(updates)))
        clusters = HDBSCAN(len(updates) // 2 + 1, 1, metric="precomputed", allow_single_cluster=True, copy=True)
        kept: Array = clusters.fit_predict(distances) >= 0
        return kept
