"""Sybils: several identities behind one update, or behind one data set.

Likeness alone proves nothing: two honest sites with one class mix reach a cosine of 0.99. So each test also
looks at the difference between the two, where honest twins show their own examples and sybils show nothing.
"""

from functools import cache, lru_cache

import numpy as np

from fedledger.aggregator.screens.blocks import blocks, span_of, unit, without
from fedledger.aggregator.screens.free_riding import POWER, Effort, structure
from fedledger.aggregator.screens.screen import RoundView, Screen, generator
from fedledger.agreement import Policy
from fedledger.document import to_hex
from fedledger.layout import Array
from fedledger.record import MAX_PAIRS, SKETCH_BITS, Evidence, Measurement, Pair, Test, fixed

_MIN_NODES = 4
_WINDOW = 8
_MIN_WINDOW = 4
_MIN_ROWS = 32
_BUCKETS = 2048
# Cosines from which a pair is worth a closer look.
_COPY_FROM = 0.8
_FINE_FROM = 0.08


class Sybil(Screen):
    """Finds pairs that share an update or a data set (our own tests)."""

    def measure(self, view: RoundView) -> Measurement:
        if len(view.updates) < _MIN_NODES:
            return Measurement(abstained=f"fewer than {_MIN_NODES} updates")
        copies, shared = _Copies(view), _SharedData(view)
        if not copies.measurable:
            return Measurement(abstained="the model has no hidden layer")
        if view.claimed:
            nominated = [(pair.test, pair.nodes) for pair in view.claimed.pairs]
        else:
            nominated = [(Test.COPY, nodes) for nodes in copies.nominate()]
            nominated += [(Test.SHARED_DATA, nodes) for nodes in shared.nominate()]
        examine = {Test.COPY: copies.examine, Test.SHARED_DATA: shared.examine}
        pairs = (examine[test](nodes) for test, nodes in nominated if test in examine)
        return Measurement(pairs=[pair for pair in pairs if pair])

    def evidence(self, measurement: Measurement, policy: Policy) -> list[Evidence]:
        def telling(pair: Pair) -> bool:
            if pair.test is Test.COPY:
                return pair.likeness >= policy.clone_likeness_from and pair.difference < policy.effort_below
            return pair.likeness >= policy.likeness_from and pair.difference <= policy.distinctness_to

        return [
            Evidence(
                test=pair.test,
                node=pair.nodes[0],
                other=pair.nodes[1],
                score=pair.difference,
                sketches=pair.sketches[0] + pair.sketches[1].removeprefix("0x"),
            )
            for pair in filter(telling, measurement.pairs)
        ][:MAX_PAIRS]


class _Copies:
    """One update sent twice, perhaps rescaled or with noise added: the difference holds no gradient."""

    def __init__(self, view: RoundView) -> None:
        self._view = view
        self._effort = Effort(view)
        self.measurable = self._effort.measurable
        self._rest = cache(self._rest_of)

    def nominate(self) -> list[tuple[int, int]]:
        nodes = self._view.updates.nodes
        vectors = np.array([_joined(self._rest_of(node)) for node in nodes], np.float32)
        close = _closest(nodes, vectors @ vectors.T, _COPY_FROM)
        return [pair for pair in close if self._difference(*pair) < 2 * self._limit]

    def examine(self, nodes: tuple[int, int]) -> Pair | None:
        # Two free-riders resemble each other too, and under heavy noise every difference is shapeless.
        if min(structure(self._rest(node)) for node in nodes) < POWER * self._limit or not self._has_power(nodes):
            return None
        sketches = _sketches(self._view, *(_joined(self._rest(node)) for node in nodes))
        return Pair(test=Test.COPY, nodes=nodes, sketches=sketches, difference=fixed(max(1, self._difference(*nodes))))

    @property
    def _limit(self) -> float:
        return self._view.policy.effort_below / fixed(1)

    def _has_power(self, nodes: tuple[int, int]) -> bool:
        others = [node for node in self._view.updates.nodes if node not in nodes]
        sample = others[:: -(-len(others) // 8)]
        return bool(np.quantile([self._difference(nodes[0], other) for other in sample], 0.75) >= POWER * self._limit)

    def _difference(self, first: int, second: int) -> float:
        a, b = self._rest(first), self._rest(second)
        # Noise may be on either side or on both; each of these cancels what the two share in one of those cases.
        forms = ([x - y for x, y in zip(a, b, strict=True)], _less(a, b), _less(b, a))
        return min(map(structure, forms))

    def _rest_of(self, node: int) -> list[Array]:
        updates = self._view.updates
        update = updates[updates.nodes.index(node)]
        return self._effort.rest([block.of_update(update) for block in self._effort.blocks])


class _SharedData:
    """One data set, shuffled anew by each identity.

    The strongest directions of an update come from its data's distribution, and the weak ones from single
    examples. In those, a sybil's update is as close to its double's earlier updates as to its own.
    """

    def __init__(self, view: RoundView) -> None:
        self._view = view
        large = [block for block in blocks(view.updates.layout, view.sketch_key, 3) if len(block.offsets) >= _MIN_ROWS]
        self._block = large[0] if large else None
        self._decay = span_of([self._block.of_model(view.model)]) if self._block else None
        self._fine = cache(self._fine_of)

    def nominate(self) -> list[tuple[int, int]]:
        view = self._view
        nodes = tuple(node for node in view.updates.nodes if len(view.earlier_turns(node)) >= _MIN_WINDOW - 1)
        if self._block is None or len(nodes) < _MIN_NODES:
            return []
        vectors = np.array([self._fine_of(view.round, node) for node in nodes])
        cosines = vectors @ vectors.T
        # What a node shares with most others is no sign of one data set.
        usual = np.quantile(cosines, 0.3, axis=1)
        return _closest(nodes, cosines - 2 * np.maximum.outer(usual, usual).clip(0), _FINE_FROM)

    def examine(self, nodes: tuple[int, int]) -> Pair | None:
        view = self._view
        common = set.intersection(*(set(view.earlier_turns(node)) for node in nodes))
        rounds = [*sorted(common), view.round][-_WINDOW:]
        if self._block is None or len(rounds) < _MIN_WINDOW:
            return None
        a, b = (np.array([self._fine(round, node) for round in rounds]) for node in nodes)
        # Each one's later updates against each one's earlier ones. Whoever imitates another's past stands out here.
        lagged = [float(np.tril(later @ earlier.T, -1).sum()) for later in (a, b) for earlier in (a, b)]
        distinctness = 1 - min(lagged) / max(lagged) if min(lagged) > 0 else 1
        sketches = _sketches(view, a.sum(0), b.sum(0))
        return Pair(test=Test.SHARED_DATA, nodes=nodes, sketches=sketches, difference=fixed(distinctness))

    def _fine_of(self, round: int, node: int) -> Array:
        """An update without its strongest quarter of directions, the rest brought to about one size."""
        view, updates = self._view, self._view.updates
        assert self._block and self._decay is not None
        update = updates[updates.nodes.index(node)] if round == view.round else view.history.update(round, node)
        if update is None:
            return np.zeros(self._block.offsets.size, np.float32)
        matrix = unit(self._block.of_update(update))
        squares, directions = np.linalg.eigh(matrix @ matrix.T)
        sizes, weak = np.sqrt(np.maximum(squares, 0)), slice(0, 3 * len(matrix) // 4)
        gains = 1 / (sizes[weak] + 0.01 * sizes[-1] + 1e-30)
        fine = (directions[:, weak] * gains) @ directions[:, weak].T @ matrix
        return unit(without(fine, self._decay)).ravel().astype(np.float32)


def _closest(nodes: tuple[int, ...], closeness: Array, floor: float) -> list[tuple[int, int]]:
    """Each node with its nearest other, the closest pairs first."""
    np.fill_diagonal(closeness, -np.inf)
    nearest = {(min(row, other), max(row, other)) for row, other in enumerate(closeness.argmax(1).tolist())}
    ranked = sorted(nearest, key=lambda pair: (-closeness[pair], pair))[:MAX_PAIRS]
    return [(nodes[a], nodes[b]) for a, b in ranked if closeness[a, b] >= floor]


def _joined(parts: list[Array]) -> Array:
    return unit(np.concatenate([part.ravel() for part in parts]))


def _less(parts: list[Array], others: list[Array]) -> list[Array]:
    rests = [without(part, span_of([other])) for part, other in zip(parts, others, strict=True)]
    return [
        rest * (np.linalg.norm(rest) > 1e-9 * np.linalg.norm(part)) for rest, part in zip(rests, parts, strict=True)
    ]


def _sketches(view: RoundView, first: Array, second: Array) -> tuple[str, str]:
    """The signs of secret random projections (Charikar 2002): two differ in `angle / pi` of their bits."""
    buckets, signs, projection = _projection(view.sketch_key, len(first))
    a, b = (
        to_hex(np.packbits(projection @ np.bincount(buckets, vector * signs, _BUCKETS) > 0).tobytes())
        for vector in (first, second)
    )
    return a, b


@lru_cache(maxsize=2)
def _projection(key: bytes, size: int) -> tuple[Array, Array, Array]:
    random = generator(key, "sketch")
    return (
        random.randint(_BUCKETS, size=size),
        random.choice([-1, 1], size),
        random.standard_normal((SKETCH_BITS, _BUCKETS)),
    )
