"""What the two sybil tests share: finding close pairs, guarding against imitation, and sketches."""

from functools import lru_cache

import numpy as np

from fedledger.aggregator.screens.blocks import span_of, unit, without
from fedledger.aggregator.view import RoundView, generator
from fedledger.protocol.document import to_hex
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import MAX_PAIRS, SKETCH_BITS

_BUCKETS = 2048


def closest(nodes: tuple[int, ...], closeness: Array, floor: float) -> list[tuple[int, int]]:
    """Pairs each node with its nearest other, the closest pairs first."""
    np.fill_diagonal(closeness, -np.inf)
    nearest = {(min(row, other), max(row, other)) for row, other in enumerate(closeness.argmax(1).tolist())}
    ranked = sorted(nearest, key=lambda pair: (-closeness[pair], pair))[:MAX_PAIRS]
    return [(nodes[a], nodes[b]) for a, b in ranked if closeness[a, b] >= floor]


def shared_news(first: Array, second: Array, earlier: list[Array]) -> float:
    """The cosine of what is new in two unit vectors. Whoever imitates a node's earlier updates shares none of it."""
    known = span_of(earlier) if earlier else np.zeros((0, len(first)))
    news = [without(vector.astype(np.float64), known) for vector in (first, second)]
    return float(unit(news[0]) @ unit(news[1])) if min(map(np.linalg.norm, news)) > 1e-3 else 0.0


def sketches(view: RoundView, first: Array, second: Array) -> tuple[str, str]:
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
    buckets, signs = random.randint(_BUCKETS, size=size), random.choice([-1, 1], size)
    return buckets, signs, random.standard_normal((SKETCH_BITS, _BUCKETS))
