"""Cleansing by mixtures and the Bayesian information criterion. It needs no clean set."""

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
        rows, classes = inputs.flatten(1).double(), labels.numpy()
        if len(labels) < 2 * _FEWEST:
            return torch.ones(len(labels), dtype=torch.bool)
        points = torch.pca_lowrank(rows, min(self.dimensions, *rows.shape), niter=4)[0].numpy() * len(rows) ** 0.5
        owners, members = self._components(points, classes)

        def cost(trial: Array) -> float:
            """Two components merge into the same one either way round, so the way that moves fewer must cost less."""
            return _bic(points, trial) + 0.1 * int((owners[trial] != classes).sum())

        while cost(best := min([members, *_trials(points, owners, members)], key=cost)) < cost(members):
            members = best
        return torch.from_numpy(owners[members] == classes)

    def _components(self, points: Array, classes: Array) -> tuple[Array, Array]:
        """Each component's class, and each example's component."""
        from sklearn.cluster import KMeans

        owners, members = list[int](), np.zeros(len(classes), int)
        for label in np.unique(classes):
            own = points[classes == label]
            sizes = range(2, 1 + min(self.components, len(np.unique(own, axis=0)) // _FEWEST))
            splits = [np.zeros(len(own), int), *(KMeans(it, n_init=3, random_state=0).fit_predict(own) for it in sizes)]
            best = splits[int(np.argmin([_bic(own, split) for split in splits]))]
            members[classes == label] = len(owners) + best
            owners += [label] * (best.max() + 1)
        return np.array(owners), members


def _trials(points: Array, owners: Array, members: Array) -> Iterator[Array]:
    """For each component: without the examples that another class explains better, and without any."""
    fits = np.full((len(points), len(owners)), -np.inf)
    for component in (alive := np.unique(members)):
        fits[:, component] = _log_density(points[members == component], points)
    for component in alive:
        own, kin = members == component, owners == owners[component]
        biased = fits + _MARGIN * kin
        yield np.where(own & ~kin[biased.argmax(1)], biased.argmax(1), members)
        if kin[alive].sum() > 1:
            biased[:, component] = -np.inf
            yield np.where(own, biased.argmax(1), members)


def _bic(points: Array, members: Array) -> float:
    """Of hard assignments to Gaussians with diagonal covariances."""
    groups = [points[members == component] for component in np.unique(members)]
    fit = sum(_log_density(it, it).sum() - len(it) * math.log(len(points)) for it in groups)
    return float(len(groups) * (2 * points.shape[1] + 1) / 2 * math.log(len(points)) - fit)


def _log_density(group: Array, points: Array) -> Array:
    """Times the group's size. Variances shrink towards a prior, since a few examples would give none."""
    variances = (len(group) * group.var(0) + 2 * 0.5) / (len(group) + 2) + 0.01
    found: Array = math.log(len(group)) - ((points - group.mean(0)) ** 2 / variances + np.log(variances)).sum(1) / 2
    return found
