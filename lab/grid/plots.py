"""A grid's table as pictures: one panel for each split, with seeds averaged."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fedledger.reporting.rows import Row

_BARS = {
    "accuracy": "unattacked_accuracy",
    "attack_success": "unattacked_success",
    "honest_left_out": None,
    "cheaters_penalised": None,
}


def plot(rows: list[Row], out: Path) -> None:
    """Writes a bar chart in `out` for each main column that has values."""
    for column, baseline in _BARS.items():
        measured = [row for row in rows if row[column] is not None]
        if measured:
            _bars(measured, column, baseline).savefig(out / f"{column.replace('_', '-')}.png", dpi=120)


def _bars(rows: list[Row], column: str, baseline: str | None) -> Figure:
    attacks, defences, splits = (
        list(dict.fromkeys(row[key] for row in rows)) for key in ("attack", "defence", "split")
    )
    figure = Figure((3 + 4 * len(splits), 1.6 + 0.2 * len(attacks) * (len(defences) + 0.5)), layout="constrained")
    panels, height = figure.subplots(1, len(splits), sharex=True, sharey=True, squeeze=False)[0], 0.8 / len(defences)
    for panel, split in zip(panels, splits, strict=True):
        for place, defence in enumerate(defences):
            own = [row for row in rows if (row["split"], row["defence"]) == (split, defence)]
            heights = np.arange(len(attacks)) - 0.4 + height * (place + 0.5)
            panel.barh(heights, _means(own, attacks, column), height, label=_text(defence))
            if baseline:
                label = "attackers absent" if place == len(defences) - 1 else None
                panel.plot(_means(own, attacks, baseline), heights, "k|", label=label)
        panel.set(title=_text(split), xlabel=column.replace("_", " "))
    panels[0].set_yticks(range(len(attacks)), list(map(_text, attacks)))
    panels[0].set_ylim(len(attacks) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def _means(rows: list[Row], attacks: list[str], column: str) -> list[float]:
    values = ([row[column] for row in rows if row["attack"] == name and row[column] is not None] for name in attacks)
    return [float(np.mean(found)) if found else np.nan for found in values]


def _text(label: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return label.replace("$", r"\$")
