"""The base class of the lab's systems, what one is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from fedledger.config.methods import Section
from fedledger.errors import BadInput
from fedledger.lab.in_memory import InMemoryFederation
from fedledger.protocol.layout import Array
from fedledger.training.task import Task

Table = tuple[Array, Array]


@dataclass(frozen=True)
class Comparison:
    """One measure of a system, beside the same measure of its control. `epsilon` is any privacy guarantee."""

    measure: str
    result: float | None
    control: str
    control_result: float | None
    epsilon: float | None = None


class Testbed:
    """The nodes and the test set of a plan. `task_with` builds the plan's task with some config keys replaced."""

    def __init__(self, task_with: Callable[[dict[str, Any]], Task]) -> None:
        self.task_with = task_with
        self.federation = InMemoryFederation(task_with({}))
        self.terms = self.federation.task.terms

    @cached_property
    def tables(self) -> list[Table]:
        """Each node's examples, as rows of floats and their classes."""
        return [_table(*self.federation.examples(node)) for node in range(self.terms.nodes)]

    @cached_property
    def pooled(self) -> Table:
        """All the nodes' examples together."""
        rows, labels = zip(*self.tables, strict=True)
        return np.concatenate(rows), np.concatenate(labels)

    @cached_property
    def test(self) -> Table:
        """The test set, as rows of floats and their classes."""
        dataset = self.federation.task.shared_dataset("test_dataset")
        return _table(*self.federation.classified(dataset, "in test_dataset()"))

    @cached_property
    def classes(self) -> int:
        """The number of classes, which is public, and so taken from the test set."""
        classes = max(2, int(self.test[1].max()) + 1)
        if self.pooled[1].max() >= classes:
            raise BadInput(f"task: a node has class {self.pooled[1].max()}, and test_dataset() has not; add examples")
        return classes

    def compare(self, scores: Array, control: str, control_scores: Array, epsilon: float | None) -> list[Comparison]:
        """Compares two models by their class scores on the test set: in accuracy and, for two classes, in AUC."""
        labels = self.test[1]
        result, baseline = (float((side.argmax(1) == labels).mean()) for side in (scores, control_scores))
        comparisons = [Comparison("accuracy", result, control, baseline, epsilon)]
        if self.classes == 2:
            result, baseline = (roc_auc_score(labels, side[:, 1] - side[:, 0]) for side in (scores, control_scores))
            comparisons.append(Comparison("auc", float(result), control, float(baseline), epsilon))
        return comparisons


class System(Section):
    """A way to learn or compute together. Its fields are its settings, and its docstring first names its paper."""

    def run(self, testbed: Testbed) -> list[Comparison]:
        """Runs the system and its control on the same data."""
        raise NotImplementedError


def _table(inputs: torch.Tensor, labels: torch.Tensor) -> Table:
    if not inputs.isfinite().all():
        raise BadInput("task: this system takes the inputs as they are, and some are not finite; fill missing values")
    return inputs.reshape(len(inputs), -1).double().numpy(), labels.numpy()
