"""Fed-SMP with a random mask, which needs no validation set. The product's own mask keeps the largest gradients."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.defence import Defence
from fedledger.aggregator.screens import sparse_mask
from fedledger.aggregator.view import RoundView
from fedledger.crypto.csprng import Csprng
from fedledger.lab.in_memory import InMemoryFederation
from fedledger.lab.systems.system import Comparison, System, Testbed
from fedledger.protocol.layout import Weights
from fedledger.protocol.round_record import ScreenScores
from fedledger.protocol.update import Update
from fedledger.training.task import Task


class RandomMask(sparse_mask.SparseMask):
    """Keeps a share of the coordinates that the round's seed picks."""

    needs_validation: ClassVar[bool] = False

    def measure(self, view: RoundView) -> ScreenScores:
        """Records the mask, and scores nothing."""
        lots = Csprng(view.seed).uniform(view.updates.layout.parameter_size)
        view.findings["mask"] = np.packbits(sparse_mask.strongest(lots, self.kept_share))
        return ScreenScores()


class RandomlyMaskedFederation(InMemoryFederation):
    """A federation under central privacy whose rounds move only a random share of the coordinates."""

    def __init__(self, task: Task, kept_share: float) -> None:
        self._kept_share = kept_share
        super().__init__(task)

    def defence(self) -> Defence:
        """Puts the random mask in the place of the product's."""
        mask = RandomMask(kept_share=self._kept_share)
        return replace(super().defence(), screens={sparse_mask.NAME: mask})

    def next_model(self, updates: dict[int, Update], weights: Weights, round: int) -> Weights:
        """Scales each update by the inverse of the share first, so that the masked one is unbiased."""
        scale = 1 / self._kept_share
        scaled = {
            node: Update.of_parameters(self.layout, scale * update.parameters(self.layout))
            for node, update in updates.items()
        }
        return super().next_model(scaled, weights, round)


class RandomMaskFedSmp(System):
    """Fed-SMP: central privacy on a random share of the coordinates, which alone are sent and noised (Hu 2022)."""

    epsilon: float = Field(default=8.0, ge=0.01, le=1000, description="use a number from 0.01 to 1000, such as 8.0")
    kept_share: float = Field(default=0.4, gt=0, lt=1, description="use a share of the parameters, under 1")

    def run(self, testbed: Testbed) -> list[Comparison]:
        """Compares it with DP-FedAvg on all coordinates, at the same epsilon."""
        task = testbed.task_with({"privacy": {"mode": "central", "epsilon": self.epsilon}})
        masked, dense = RandomlyMaskedFederation(task, self.kept_share), InMemoryFederation(task)
        result, control = (federation.accuracy_of(federation.final_model()) for federation in (masked, dense))
        return [Comparison("accuracy", result, "no mask", control, self.epsilon)]
