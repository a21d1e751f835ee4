"""Data poisoning and Byzantine attacks, which lower the model's accuracy."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedledger.lab.attacks.attack import Attack, AttackerSet, Scene
from fedledger.protocol.layout import Array
from fedledger.training.task import Examples


class LabelFlip(Attack):
    """Every label y becomes C - 1 - y (Fang 2020)."""

    def poison(self, scene: Scene, node: int) -> Examples:
        """Reverses the order of the classes."""
        inputs, labels = scene.data(node)
        return inputs, scene.cast.classes - 1 - labels


class TargetedFlip(Attack):
    """One class is labelled as another (Tolpegin 2020)."""

    def poison(self, scene: Scene, node: int) -> Examples:
        """Labels the source class as the target."""
        inputs, labels = scene.data(node)
        return inputs, torch.where(labels == scene.cast.source, scene.cast.target, labels)

    def probe(self, attackers: AttackerSet) -> Tensor:
        """Returns the source class's test inputs."""
        return attackers.test[0][attackers.test[1] == attackers.source]


class SignFlip(Attack):
    """Each sends its own update, negated and scaled (Li 2019)."""

    scale: float = Field(default=1.0, gt=0, description="use a positive number, such as 4.0")

    def change(self, scene: Scene, node: int) -> Array:
        """Negates and scales the node's honest update."""
        return -self.scale * scene.train(node)


class Alie(Attack):
    """All send the honest mean less z sample deviations (Baruch 2019)."""

    z: float = Field(default=1.5, description="use a number of deviations, such as 1.5")

    def change(self, scene: Scene, node: int) -> Array:
        """Shifts the honest mean by z standard deviations in every coordinate."""
        honest = scene.others()
        change: Array = honest.mean(0) - self.z * honest.std(0, ddof=1)
        return change


class Ipm(Attack):
    """All send the honest mean, negated and scaled (Xie 2020)."""

    scale: float = Field(default=10.0, gt=0, description="use a positive number, such as 2.0")

    def change(self, scene: Scene, node: int) -> Array:
        """Negates and scales the honest mean."""
        change: Array = -self.scale * scene.others().mean(0)
        return change


class MinMax(Attack):
    """All move off the honest mean until as far from any update as honest ones lie apart (Shejwalkar 2021)."""

    direction: Literal["deviation", "sign", "mean"] = Field(
        default="deviation", description="use deviation, sign or mean"
    )

    def change(self, scene: Scene, node: int) -> Array:
        """Takes the longest step from the honest mean that the distance bound allows."""
        honest = scene.others().astype(np.float64)
        mean = honest.mean(0)
        away = {"deviation": honest.std(0), "sign": np.sign(mean), "mean": mean}[self.direction]
        centred = honest - mean
        gram, along = centred @ centred.T, centred @ away
        norms = gram.diagonal()
        bound = self.distance(norms[:, None] + norms - 2 * gram).max()
        step = largest(lambda size: self.distance(norms + 2 * size * along + size**2 * (away @ away)) <= bound)
        change: Array = mean - step * away
        return change

    def distance(self, squared: Array) -> Array:
        """Reduces the squared distances to all honest updates to their maximum."""
        found: Array = squared.max(-1)
        return found


class MinSum(MinMax):
    """As Min-Max, but bounded by the sum of squared distances (Shejwalkar 2021)."""

    def distance(self, squared: Array) -> Array:
        """Reduces the squared distances to all honest updates to their sum."""
        found: Array = squared.sum(-1)
        return found


class Fang(Attack):
    """Each draws every coordinate beyond the honest extreme, against the mean's sign (Fang 2020, for trimmed means)."""

    reach: float = Field(default=2.0, gt=1, description="use a multiple of the honest extreme, over 1")

    def change(self, scene: Scene, node: int) -> Array:
        """Draws each coordinate between the honest extreme and `reach` times it."""
        honest = scene.others()
        rising = honest.mean(0) > 0
        extreme = np.where(rising, honest.min(0), honest.max(0))
        outer = np.where(rising == (extreme > 0), extreme / self.reach, extreme * self.reach)
        change: Array = extreme + (outer - extreme) * scene.cast.random(scene.round, node).random_sample(len(extreme))
        return change


def largest(feasible: Callable[[float], object]) -> float:
    """Finds the largest feasible number, by doubling and then bisection."""
    low, high = 0.0, 1.0
    while feasible(high) and high < 1e12:
        low, high = high, 2 * high
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if feasible(middle) else (low, middle)
    return low
