"""The report's pictures, as data URLs. Only numbers and the names of metrics go into them."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator

from fedledger.protocol.layout import Array, Weights
from fedledger.reporting.absence import Turnout


class Mark(NamedTuple):
    """How the map shows one part. The symbol tells it without colour."""

    symbol: str
    colour: str
    ink: str = "#1c2330"


VOID = "void round"
# From the least grave to the gravest, and so from light to dark, for print and for colour-blind readers.
MARKS: dict[str, Mark] = {
    Turnout.NOT_SELECTED: Mark("", "#ffffff"),
    Turnout.NOT_JOINED: Mark("·", "#f1f1f1"),
    Turnout.INCLUDED: Mark("✓", "#cfe6f5"),
    VOID: Mark("/", "#cfcfcf"),
    Turnout.UNUSED: Mark("U", "#c9b8e0"),
    Turnout.ABSTAINED: Mark("A", "#e0b040"),
    Turnout.MISSING: Mark("?", "#959595"),
    Turnout.LEFT_OUT: Mark("✕", "#c05200", "#ffffff"),
    Turnout.SUSPENDED: Mark("S", "#7d1426", "#ffffff"),
}
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = ".xs^v+d*"
_MOST_NAMED = 8
_MOST_DOTS = 150


def curves(lines: Mapping[str, tuple[Sequence[int], Sequence[float]]]) -> str:
    """Some series by round, each with a line style of its own."""
    figure = Figure((4.2, 2.4), layout="constrained")
    panel = figure.subplots()
    for place, (name, (rounds, values)) in enumerate(lines.items()):
        marker = _MARKERS[place % len(_MARKERS)] if len(rounds) < 40 else ""
        style = _LINE_STYLES[place % len(_LINE_STYLES)]
        panel.plot(rounds, values, marker=marker, markersize=4, linestyle=style, label=name)
    if min(min(values) for _, values in lines.values()) >= 0:
        panel.set_ylim(0, 1.05 * max(max(values) for _, values in lines.values()) or 1)
    panel.set_xlabel("round")
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    panel.ticklabel_format(axis="y", useOffset=False)
    panel.spines[["top", "right"]].set_visible(False)
    if 1 < len(lines) <= _MOST_NAMED:
        figure.legend(loc="outside right upper", fontsize=8, frameon=False)
    return _url(figure, "svg")


def round_submissions(parts: Array) -> str:
    """The map of who took part in each round, as a picture.

    `parts` has a row for each node and a column for each round, and holds places in `MARKS`. Where several share a dot
    it shows the gravest, so that no penalty is too small to see.
    """
    figure = Figure((9, min(5, 2 + len(parts) / 80)), layout="constrained")
    panel, colours = figure.subplots(), ListedColormap([mark.colour for mark in MARKS.values()])
    extent = (0.5, parts.shape[1] + 0.5, len(parts) - 0.5, -0.5)
    for axis, length in enumerate(parts.shape):
        parts = np.maximum.reduceat(parts, np.linspace(0, length, min(length, _MOST_DOTS), False, dtype=int), axis)
    panel.imshow(parts, colours, vmin=0, vmax=len(MARKS) - 1, aspect="auto", interpolation="nearest", extent=extent)
    panel.set(xlabel="round", ylabel="node")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _url(figure, "png")


def likeness(pairs: Mapping[tuple[int, int], int]) -> str:
    """A graph of the nodes found alike. `pairs` gives the rounds in which each pair was found alike."""
    nodes = list(dict.fromkeys(node for pair in sorted(pairs) for node in pair))
    places = dict(zip(nodes, np.exp(2j * np.pi * np.arange(len(nodes)) / len(nodes)), strict=True))
    figure = Figure((4.2, 2.4 if len(nodes) < 12 else 4.2), layout="constrained")
    panel = figure.subplots()
    for pair, rounds in pairs.items():
        ends = np.array([places[node] for node in pair])
        panel.plot(ends.real, ends.imag, color=MARKS[Turnout.SUSPENDED].colour, linewidth=min(rounds, 6))
    for node, place in places.items():
        box = {"boxstyle": "circle", "facecolor": "white"}
        panel.text(place.real, place.imag, str(node), ha="center", va="center", bbox=box)
    panel.set(xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), aspect="equal")
    panel.axis("off")
    return _url(figure, "svg")


def trigger(found: Weights) -> str:
    """A trigger as it would look on a grey input."""
    stamped = 0.5 * (1 - found["mask"]) + found["mask"] * found["pattern"]
    file = io.BytesIO()
    imsave(file, viewable(stamped).clip(0, 1), vmin=0, vmax=1, cmap="gray", format="png")
    return _encoded(file, "png")


def viewable(image: Array) -> Array:
    """Arranges an array as an image. What is no colour image becomes a grey grid, or a strip."""
    if image.ndim == 3 and len(image) == 3:
        return image.transpose(1, 2, 0)
    return np.atleast_2d(image).reshape(-1, image.shape[-1])


def _url(figure: Figure, kind: str) -> str:
    file = io.BytesIO()
    with rc_context({"svg.hashsalt": "fedledger"}):
        figure.savefig(file, format=kind, dpi=110)
    return _encoded(file, kind)


def _encoded(file: io.BytesIO, kind: str) -> str:
    return f"data:image/{'svg+xml' if kind == 'svg' else kind};base64,{base64.b64encode(file.getvalue()).decode()}"
