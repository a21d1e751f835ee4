"""Data sanitisation by Gaussian mixtures and the Bayesian information criterion (BIC). It needs no clean set."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedledger.protocol.layout import Array
from fedledger.training.data_sanitisation.cleanser import Cleanser
from fedledger.training.task import Task

_FEWEST = 6
# In nats. Without it, every clean example near a border would move.
_MARGIN = 4


class Bic(Cleanser):
    """Drops examples that another class's Gaussian mixture explains, for as long as BIC falls (after Li 2021)."""

    dimensions: int = Field(default=20, ge=1, description="use the principal components to keep, such as 20")
    components: int = Field(default=4, ge=1, le=32, description="use the most components of a class, up to 32")

    def kept(self, task: Task, inputs: Tensor, labels: Tensor) -> Tensor:
        """Marks the examples that end in a mixture component of their own class."""
        rows, classes = inputs.flatten(1).double(), labels.numpy()
        if len(labels) < 2 * _FEWEST:
            return torch.ones(len(labels), dtype=torch.bool)
        points = torch.pca_lowrank(rows, min(self.dimensions, *rows.shape), niter=4)[0].numpy() * len(rows) ** 0.5
        owners, members = self._components(points, classes)

        def cost(trial: Array) -> float:
            # Two components merge into the same one either way round, so the way that moves fewer must cost less.
            return _bic(points, trial) + 0.1 * int((owners[trial] != classes).sum())

        while True:
            best = min([members, *_trials(points, owners, members)], key=cost)
            if not cost(best) < cost(members):
                return torch.from_numpy(owners[members] == classes)
            members = best

    def _components(self, points: Array, classes: Array) -> tuple[Array, Array]:
        """Each component's class, and each example's component."""
        from sklearn.cluster import KMeans

        owners, members = list[int](), np.zeros(len(classes), int)
        for label in np.unique(classes):
            own = points[classes == label]
            sizes = range(2, 1 + min(self.components, len(np.unique(own, axis=0)) // _FEWEST))
            splits = [np.zeros(len(own), int)]
            splits += [KMeans(size, n_init=3, random_state=0).fit_predict(own) for size in sizes]
            best = splits[int(np.argmin([_bic(own, split) for split in splits]))]
            members[classes == label] = len(owners) + best
            owners += [label] * (best.max() + 1)
        return np.array(owners), members


def _trials(points: Array, owners: Array, members: Array) -> Iterator[Array]:
    """Proposes assignments in which a component loses the examples that another class explains better, or all."""
    fits = np.full((len(points), len(owners)), -np.inf)
    alive = np.unique(members)
    for component in alive:
        fits[:, component] = _log_density(points[members == component], points)
    for component in alive:
        own, kin = members == component, owners == owners[component]
        biased = fits + _MARGIN * kin
        yield np.where(own & ~kin[biased.argmax(1)], biased.argmax(1), members)
        if kin[alive].sum() > 1:
            biased[:, component] = -np.inf
            yield np.where(own, biased.argmax(1), members)


def _bic(points: Array, members: Array) -> float:
    """The BIC of hard assignments to Gaussians with diagonal covariances."""
    groups = [points[members == component] for component in np.unique(members)]
    fit = sum(_log_density(group, group).sum() - len(group) * math.log(len(points)) for group in groups)
    return float(len(groups) * (2 * points.shape[1] + 1) / 2 * math.log(len(points)) - fit)


def _log_density(group: Array, points: Array) -> Array:
    """The log of each point's density under the group's Gaussian, times the group's size."""
    # Variances shrink towards a prior, since a few examples would give none.
    variances = (len(group) * group.var(0) + 2 * 0.5) / (len(group) + 2) + 0.01
    found: Array = math.log(len(group)) - ((points - group.mean(0)) ** 2 / variances + np.log(variances)).sum(1) / 2
    return found
