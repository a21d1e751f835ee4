"""Ways to share examples out among nodes."""

import numpy as np
from pydantic import Field

from fedledger.config.methods import Section
from fedledger.errors import BadInput
from fedledger.protocol.layout import Array

_TRIES = 20_000


class Split(Section):
    """A way to share examples out. Its fields are its settings."""

    def shares(self, labels: Array, nodes: int, random: np.random.RandomState) -> list[Array]:
        """Returns each node's indices into `labels`, which come shuffled."""
        raise NotImplementedError


class Iid(Split):
    """Equal random shares (McMahan 2017)."""

    def shares(self, labels: Array, nodes: int, random: np.random.RandomState) -> list[Array]:
        """Cuts the examples into equal runs."""
        return np.array_split(np.arange(len(labels)), nodes)


class Dirichlet(Split):
    """Each class in proportions drawn from a Dirichlet distribution (Hsu 2019)."""

    alpha: float = Field(default=0.5, gt=0, description="use a positive number; the smaller, the more uneven")
    least: int | None = Field(default=None, ge=0, description="use the fewest examples that a node may get")

    def shares(self, labels: Array, nodes: int, random: np.random.RandomState) -> list[Array]:
        """Draws proportions until every node has enough examples."""
        counts = np.bincount(labels)
        least = min(100, len(labels) // nodes // 10) if self.least is None else self.least
        for _ in range(_TRIES):
            proportions = random.dirichlet([self.alpha] * nodes, len(counts))
            if (counts @ proportions).min() >= least + len(counts) * (least > 0):
                return _by_class(labels, proportions)
        raise BadInput(f"splits: no draw gave each node {least} examples; raise alpha, or lower least")


class Classes(Split):
    """Only a few classes a node (McMahan 2017)."""

    per_node: int = Field(default=2, ge=1, description="use a whole number of classes, 1 or more")

    def shares(self, labels: Array, nodes: int, random: np.random.RandomState) -> list[Array]:
        """Deals the classes out in turn, and divides each among its holders."""
        order = random.permutation(labels.max() + 1)
        held = np.zeros((len(order), nodes))
        for place in range(nodes * self.per_node):
            held[order[place % len(order)], place // self.per_node] = 1
        return _by_class(labels, held / held.sum(1, keepdims=True).clip(1))


class Uneven(Split):
    """Random shares whose sizes span a ratio (Li 2022)."""

    ratio: float = Field(default=10.0, ge=1, description="use the largest share over the smallest, 1 or more")

    def shares(self, labels: Array, nodes: int, random: np.random.RandomState) -> list[Array]:
        """Cuts the examples into runs of geometrically spaced sizes."""
        sizes = random.permutation(np.geomspace(1, self.ratio, nodes))
        return _cut(np.arange(len(labels)), sizes / sizes.sum())


SPLITS: dict[str, type[Split]] = {"iid": Iid, "dirichlet": Dirichlet, "classes": Classes, "uneven": Uneven}


def _by_class(labels: Array, proportions: Array) -> list[Array]:
    pieces = [_cut(np.flatnonzero(labels == label), row) for label, row in enumerate(proportions)]
    return [np.sort(np.concatenate(own)) for own in zip(*pieces, strict=True)]


def _cut(places: Array, proportions: Array) -> list[Array]:
    return np.split(places, (np.cumsum(proportions) * len(places)).round().astype(int))[:-1]
