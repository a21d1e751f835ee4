"""Layouts and updates to compute on."""

from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

from fedledger.protocol.layout import Layout, Tensor
from fedledger.protocol.update import Update, Updates


def layout_of(*sizes, buffers=()):
    parameters = [
        Tensor(name=f"p{i}", shape=(size,), dtype="float32", role="parameter") for i, size in enumerate(sizes)
    ]
    return Layout(tensors=(*parameters, *buffers))


def stacked(layout, rows):
    return Updates.stack(
        layout, {i: Update.quantise(layout, np.asarray(row, np.float32)) for i, row in enumerate(rows)}
    )


def floats(quantised, layout):
    return np.ldexp(quantised.values.astype(np.float64), layout.spread(quantised.exponents))


def exact(quantised, layout):
    exponents = layout.spread(quantised.exponents).tolist()
    return [
        value * Fraction(2) ** exponent for value, exponent in zip(quantised.values.tolist(), exponents, strict=True)
    ]


@st.composite
def rounds(draw, most_nodes=9):
    """Updates whose sizes differ by up to forty powers of ten, some of them sparse."""
    layout = layout_of(*draw(st.lists(st.sampled_from([1, 7, 512, 600]), min_size=1, max_size=2)))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    sizes = draw(st.lists(st.sampled_from([0, 1e-22, 1e-3, 3e-3, 1, 1e18]), min_size=1, max_size=most_nodes))
    density = draw(st.sampled_from([0.01, 1]))
    return stacked(
        layout, [size * random.normal(size=layout.size) * (random.random(layout.size) < density) for size in sizes]
    )
