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

    Its one score, which an auditor can redo, is the recorded mask's squared gradient as a share of the best mask's.
    """

    needs_validation: ClassVar[bool] = True
    needs_updates: ClassVar[bool] = False

    kept_share: float

    def measure(self, view: RoundView) -> ScreenScores:
        """Records the round's mask, and scores it against the best one."""
        fisher = view.clean.fisher_diagonal(view.updates.layout, view.model)
        best = strongest(fisher, self.kept_share)
        mask = np.unpackbits(view.findings.setdefault("mask", np.packbits(best)), count=len(best)).astype(bool)
        share = fisher[mask].sum() / fisher[best].sum() if fisher.any() else 1
        return ScreenScores(scores={0: fixed(share) if mask.sum() == best.sum() else 0})


def strongest(fisher: Array, share: float) -> Array:
    """A mask of the `share` of the coordinates that have the largest squared gradients."""
    best = np.zeros(len(fisher), bool)
    best[np.argsort(-fisher, kind="stable")[: max(1, int(share * len(fisher)))]] = True
    return best


def with_buffers(layout: Layout, mask: Array) -> Array:
    """Extends a mask of the parameters to the whole vector. Buffers are always kept."""
    return np.pad(mask, (0, layout.size - len(mask)), constant_values=True)


def kept(layout: Layout, findings: Weights) -> Array | None:
    """A round's mask over the whole vector, if it has one."""
    packed = findings.get(f"{NAME}|mask")
    if packed is None:
        return None
    return with_buffers(layout, np.unpackbits(packed, count=layout.parameter_size).astype(bool))
