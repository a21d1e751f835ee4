"""The originals beside what each attack made of them: a block for each attack, and a row for each defence."""

import textwrap
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from fedledger.auditor.report.charts import viewable
from fedledger.protocol.layout import Array, Weights

_MOST_SHOWN = 10


def draw_sheet(pictures: dict[tuple[str, str], Weights], path: Path) -> None:
    """Draws the pictures as one PNG. `pictures` has the keys (defence, attack), with each attack's together."""
    rows: list[tuple[str | None, str, Array]] = []
    for attack, group in groupby(pictures, lambda names: names[1]):
        names = list(group)
        rows += [(attack, "original", pictures[names[0]]["originals"])]
        rows += [(None, defence, pictures[defence, attack]["found"]) for defence, _ in names]
    if not rows:
        return
    width = min(_MOST_SHOWN, max(len(images) for _, _, images in rows))
    figure = Figure((1.05 * width, 1.1 * len(rows)))
    for panels, (title, label, images) in zip(
        figure.subplots(len(rows), width, squeeze=False, gridspec_kw={"wspace": 0.05, "hspace": 0.35}),
        rows,
        strict=True,
    ):
        for panel, image in zip(panels, images, strict=False):
            panel.imshow(viewable(image), cmap="gray", vmin=0, vmax=1, interpolation="nearest", aspect="auto")
        for place, panel in enumerate(panels):
            panel.set(xticks=[], yticks=[], box_aspect=1, visible=place < len(images))
        panels[0].set_ylabel(textwrap.fill(label, 34), rotation=0, ha="right", va="center", parse_math=False)
        if title:
            panels[0].set_title(title, loc="left", weight="bold", fontsize=10, parse_math=False)
    figure.savefig(path, dpi=110, bbox_inches="tight")
