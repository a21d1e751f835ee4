"""Measures models on one site's own holdout."""

from collections.abc import Sized

from fedledger.errors import BadInput
from fedledger.protocol.layout import Weights
from fedledger.training.batching import is_stream
from fedledger.training.evaluation import Evaluator
from fedledger.training.randomness import seed_everything
from fedledger.training.task import Task
from fedledger.training.trainer import Node


class SiteHoldout:
    """A site's own test data. Every model is measured on the same examples."""

    def __init__(self, task: Task, node: Node) -> None:
        self._task = task
        self._node = node
        # A turn calls `dataset` first, and `holdout` may rely on that.
        task.site_examples("dataset", node)
        dataset = task.site_examples("holdout", node)
        if dataset is None or (isinstance(dataset, Sized) and not len(dataset)):
            raise BadInput("holdout() gives this site no example")
        self._dataset = dataset
        self.examples = len(dataset) if isinstance(dataset, Sized) else None

    def metrics(self, model: Weights) -> dict[str, float | None]:
        """Measures a whole model, frozen tensors included."""
        dataset = self._task.site_examples("holdout", self._node) if is_stream(self._dataset) else self._dataset
        seed_everything(0)
        return Evaluator(self._task, {}, dataset).metrics(model)
