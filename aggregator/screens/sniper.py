"""Sniper: a poisoning screen that keeps the closest majority of the updates."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from fedledger.aggregator.screens.reweighting import ReweightingScreen
from fedledger.aggregator.view import RoundView
from fedledger.kernels.gram import squared_distances
from fedledger.protocol.layout import Array


class Sniper(ReweightingScreen):
    """Keeps the largest clique at the least distance that links a majority of the updates (after Cao 2019)."""

    # The search for a clique can take exponential time.
    most_nodes: ClassVar[int] = 64

    def weigh(self, view: RoundView) -> Array:
        """Finds the least distance at which a majority forms a clique, and keeps the largest such clique."""
        import networkx

        distances, count = squared_distances(view.updates), len(view.updates)

        def majorities(limit: int) -> Iterator[list[int]]:
            linked = networkx.from_numpy_array((distances <= limit) & ~np.eye(count, dtype=bool))
            cliques = networkx.find_cliques(networkx.k_core(linked, count // 2))
            return (sorted(clique) for clique in cliques if 2 * len(clique) > count)

        limits = sorted(set(distances.ravel()))
        least = limits[bisect_left(limits, True, key=lambda limit: any(majorities(limit)))]
        return np.isin(range(count), min(majorities(least), key=lambda clique: (-len(clique), clique)))
