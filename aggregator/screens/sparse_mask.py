"""Fed-SMP's mask (Hu 2022): the only coordinates that a private round moves, and so the only ones that get noise."""

from typing import ClassVar

import numpy as np

from fedledger.aggregator.screens.screen import Screen
from fedledger.aggregator.view import RoundView
from fedledger.protocol.layout import Array, Layout, Weights
from fedledger.protocol.round_record import ScreenScores, fixed

NAME = "fed-smp"


class SparseMask(Screen):
    """Keeps the coordinates with the largest gradients on the validation set. It reads no update.

    Its one score is the share of the best mask's energy that the recorded mask holds, which an auditor can redo.
    """

    needs_validation: ClassVar[bool] = True
    needs_updates: ClassVar[bool] = False

    kept_share: float

    def measure(self, view: RoundView) -> ScreenScores:
        energy = view.clean.energy(view.updates.layout, view.model)
        best = strongest(energy, self.kept_share)
        mask = np.unpackbits(view.findings.setdefault("mask", np.packbits(best)), count=len(best)).astype(bool)
        share = energy[mask].sum() / energy[best].sum() if energy.any() else 1
        return ScreenScores(scores={0: fixed(share) if mask.sum() == best.sum() else 0})


def strongest(energy: Array, share: float) -> Array:
    best = np.zeros(len(energy), bool)
    best[np.argsort(-energy, kind="stable")[: max(1, int(share * len(energy)))]] = True
    return best


def with_buffers(layout: Layout, mask: Array) -> Array:
    """They are always kept."""
    return np.pad(mask, (0, layout.size - len(mask)), constant_values=True)


def kept(layout: Layout, findings: Weights) -> Array | None:
    """A round's mask over the whole vector, if it has one."""
    if (packed := findings.get(f"{NAME}|mask")) is None:
        return None
    return with_buffers(layout, np.unpackbits(packed, count=layout.parameter_size).astype(bool))
