"""The two points at which site audits look into a node's turn."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn


class TurnObserver:
    """Sees a turn's data set and its model. This one does nothing with either."""

    def records(self, index: int, dataset: Any) -> Any:
        """Is shown a node's data set, and returns the one to train on."""
        return dataset

    def training(self, model: nn.Module) -> AbstractContextManager[None]:
        """Returns the context in which the model is trained. A turn that starts again enters another."""
        return nullcontext()
