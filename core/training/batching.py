"""Cuts any data set into batches, and deals with the last one."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from fedledger.errors import BadInput, Failure
from fedledger.training.model_errors import machine_trouble

log = logging.getLogger(__name__)

Collate = Callable[[list[Any]], Any] | None


class _Stream(IterableDataset[Any]):
    """A generator, or any other iterable, as torch's loader takes it."""

    def __init__(self, examples: Iterable[Any]) -> None:
        self._examples = examples

    def __iter__(self) -> Iterator[Any]:
        return iter(self._examples)


def is_stream(dataset: Any) -> bool:
    """Whether a data set's examples can be read only in order, and perhaps only once."""
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def batches(dataset: Any, size: int, collate: Collate, shuffle: bool, no_single: bool) -> Iterator[Any]:
    """Cuts a data set or a stream into batches of `size` examples.

    `no_single` joins a last batch of one example to the one before, since BatchNorm and `squeeze` fail on it.
    """
    _require_examples(dataset)
    no_single = no_single and size > 1
    if is_stream(dataset):
        return _streamed(
            dataset if isinstance(dataset, IterableDataset) else _Stream(dataset), size, collate, no_single
        )
    groups = list((torch.randperm(len(dataset)) if shuffle else torch.arange(len(dataset))).split(size))
    if no_single and len(groups) > 1 and len(groups[-1]) == 1:
        groups[-2:] = [torch.cat(groups[-2:])]
    return batches_of(dataset, groups, collate)


def batches_of(dataset: Any, groups: list[Tensor], collate: Collate) -> Iterator[Any]:
    """One batch for each group of indices."""
    gather = None if collate else _gatherer(dataset)
    if gather:
        return (gather(group) for group in groups if len(group))
    indices = [group.tolist() for group in groups if len(group)]
    return iter(DataLoader(dataset, batch_sampler=indices, collate_fn=collate))


def for_each(given: Iterable[Any], work: Callable[[Any], None]) -> None:
    """Does `work` on each batch. A last batch of another size on which it fails is dropped, as by `drop_last`."""
    remaining, previous = iter(given), None
    for batch in remaining:
        try:
            work(batch)
        except Exception as error:
            odd = previous is not None and _length(previous) != _length(batch)
            if not odd or isinstance(error, Failure) or machine_trouble(error) or next(remaining, None) is not None:
                raise
            log.debug("dropping a last batch of another size, on which the model fails: %r", error)
        previous = batch


def tensors_in(batch: Any) -> Iterator[Tensor]:
    """Every tensor in a batch's lists, tuples and dicts."""
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(part)


def _length(batch: Any) -> list[torch.Size]:
    return [tensor.shape[:1] for tensor in tensors_in(batch)]


def _require_examples(dataset: Any) -> None:
    if isinstance(dataset, DataLoader):
        raise BadInput("task: a data set function returned a DataLoader; return its Dataset, and set batch_size")
    if isinstance(dataset, tuple) and len(dataset) == 2 and all(hasattr(part, "shape") for part in dataset):
        raise BadInput("task: a data set function returned two arrays; return TensorDataset(inputs, targets)")
    if not is_stream(dataset) and not isinstance(dataset, Sized):
        raise BadInput(f"task: the data set {type(dataset).__name__} has no length; give it __len__")


def _streamed(stream: IterableDataset[Any], size: int, collate: Collate, no_single: bool) -> Iterator[Any]:
    if not no_single:
        yield from DataLoader(stream, size, collate_fn=collate)
        return
    collate, held = collate or default_collate, None
    for examples in DataLoader(stream, size, collate_fn=list):
        if held is not None and len(examples) == 1:
            examples = held + examples
        elif held is not None:
            yield collate(held)
        held = examples
    if held is not None:
        yield collate(held)


def _gatherer(dataset: Any) -> Callable[[Tensor], list[Tensor]] | None:
    """Takes a whole batch out of tensors at once, where torch's loader would stack it example by example."""
    if type(dataset) is TensorDataset and all(_plain(tensor) for tensor in dataset.tensors):
        return lambda rows: [tensor.index_select(0, rows.to(tensor.device)) for tensor in dataset.tensors]
    inner = _gatherer(dataset.dataset) if type(dataset) is Subset else None
    if inner is None:
        return None
    indices = np.asarray(dataset.indices.cpu() if isinstance(dataset.indices, Tensor) else dataset.indices)
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        return None
    places = torch.from_numpy(indices.astype(np.int64))
    places = places.where(places >= 0, places + len(dataset.dataset))
    return lambda rows: inner(places[rows])


def _plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
