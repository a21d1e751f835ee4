"""A data set of the same kind and size with other records, to see whether an update depends on the records at all."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset

from fedledger.training.batching import is_stream
from fedledger.training.turn_observer import TurnObserver


class Substitution(TurnObserver):
    """Has a turn train on half of the records, each twice, and each in another place."""

    def records(self, index: int, dataset: Any) -> Any:
        """Keeps the data set's class where it can, since a task's own loop may use that class's attributes."""
        if is_stream(dataset):
            return _EverySecondTwice(dataset)
        rows = [len(dataset) - 1 - place // 2 for place in range(len(dataset))]
        if isinstance(dataset, list | tuple | np.ndarray | torch.Tensor):
            return _taken(dataset, rows)
        attributes = getattr(dataset, "__dict__", {})
        replaced = {name: _replaced(value, rows) for name, value in attributes.items()}
        if all(replaced[name] is value for name, value in attributes.items()):
            return Subset(dataset, rows)
        other = copy.copy(dataset)
        vars(other).update(replaced)
        return other


class _EverySecondTwice(IterableDataset[Any]):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[Any]:
        for place, record in enumerate(self._stream):
            if place % 2:
                yield from (record, record)


def _replaced(value: Any, rows: list[int]) -> Any:
    """An attribute with these rows, if it has one for each record or is a tuple of such. Otherwise the same object."""
    if type(value) is tuple and value and all(_has_rows(part, len(rows)) for part in value):
        return tuple(_taken(part, rows) for part in value)
    return _taken(value, rows) if _has_rows(value, len(rows)) else value


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return tuple(value.shape[:1]) == (count,)
    return isinstance(value, list | range) and len(value) == count


def _taken(value: Any, rows: list[int]) -> Any:
    return value[rows] if isinstance(value, np.ndarray | torch.Tensor) else [value[row] for row in rows]
