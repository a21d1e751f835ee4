"""A salted Merkle root over a node's records. Without the salt it reveals nothing of them, not even their number."""

import hashlib
import logging
import math
import random
import time
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from fedledger.crypto import merkle
from fedledger.protocol.document import to_hex
from fedledger.training.batching import batches_of, is_stream
from fedledger.training.randomness import seed_everything
from fedledger.training.task import Task

log = logging.getLogger(__name__)

RECORDS_PER_LEAF = 1024
# Tensors are read this many bytes at a time, so that a memory map of large records is never held whole.
_BYTES_AT_ONCE = 2**24
_SECONDS_BEFORE_ESTIMATE = 5
_DEEPEST = 16
_TRIED_RECORDS = 16
OWN_STREAM = "train() reads a stream in its own way; give the data set a length and __getitem__"


class NotCommittable(Exception):
    """The records have no root, for this reason. It goes into an audit's findings, so it quotes no record."""


@dataclass(frozen=True)
class RecordsCommitment:
    """The root, which the node publishes, and the number of records, which only an auditor at the site learns."""

    root: str
    count: int


class RecordsTree:
    """Hashes records as they come. It holds 32 bytes for each leaf, and no record."""

    def __init__(self, salt: bytes) -> None:
        self._salt = salt
        self._leaves: list[bytes] = []
        self._digest = hashlib.sha256(salt)
        self._in_leaf = 0

    def add(self, value: Any, records: int = 1) -> None:
        """Adds one record, or a batch of several."""
        for part in encoded(value):
            self._digest.update(part)
        self._in_leaf += records
        if self._in_leaf >= RECORDS_PER_LEAF:
            self._leaves.append(self._leaf())
            self._digest, self._in_leaf = hashlib.sha256(self._salt), 0

    def root(self) -> str:
        """The root over all that was added."""
        return to_hex(merkle.root([*self._leaves, self._leaf()]))

    def _leaf(self) -> bytes:
        return merkle.leaf(len(self._leaves), self._digest.digest())


def commit_records(dataset: Any, salt: bytes, seconds: float = math.inf) -> RecordsCommitment:
    """Reads a data set that has a length once through, in order, and returns its commitment.

    Random augmentation draws from a fixed seed meanwhile, so the root covers it. Raises `NotCommittable` if a record
    cannot be read or hashed, or if reading all would take over `seconds`.
    """
    tree, done, started = RecordsTree(salt), 0, time.monotonic()
    try:
        count = len(dataset)
        with fixed_randomness():
            for value, records in _in_order(dataset):
                tree.add(value, records)
                done += records
                elapsed = time.monotonic() - started
                if elapsed > min(seconds, _SECONDS_BEFORE_ESTIMATE) and elapsed * count / done > seconds:
                    raise NotCommittable(f"reading all {count:,} records would take over {seconds:.0f} s")
    except NotCommittable:
        raise
    except Exception as error:
        # The user's own loop may skip a record that cannot be read, so this must not end the turn.
        reason = f"reading record {done} raised {type(error).__name__}"
        log.info("%s: %s", reason, error)
        raise NotCommittable(reason) from error
    return RecordsCommitment(tree.root(), count)


def why_not_committable(task: Task, dataset: Any) -> str | None:
    """Tries a few records before round 1, and returns why no audit could hold updates against them, if it could not."""
    if is_stream(dataset):
        return OWN_STREAM if task.has("train") else None
    first = Subset(dataset, range(min(len(dataset), _TRIED_RECORDS)))
    try:
        repeats = commit_records(first, b"") == commit_records(first, b"")
    except NotCommittable as trouble:
        return str(trouble)
    return None if repeats else "a record differs each time that it is read; draw from the global random generators"


class CommittedStream(IterableDataset[Any]):
    """A stream whose records are hashed as training reads them, since it may give them only once."""

    def __init__(self, stream: Any, salt: bytes) -> None:
        self._stream = stream
        self._tree = RecordsTree(salt)
        self._longest_pass = 0
        self._trouble: NotCommittable | None = None

    @staticmethod
    def of(stream: Any, salt: bytes) -> "CommittedStream":
        """Wraps a stream, and keeps its length if it has one."""
        return (_SizedCommittedStream if isinstance(stream, Sized) else CommittedStream)(stream, salt)

    def __iter__(self) -> Iterator[Any]:
        for count, record in enumerate(self._stream, 1):
            self._longest_pass = max(self._longest_pass, count)
            try:
                self._tree.add(record)
            except NotCommittable as trouble:
                self._trouble = trouble
            yield record

    def commitment(self) -> RecordsCommitment:
        """The commitment to all that has been read. Raises `NotCommittable` if a record could not be hashed."""
        if self._trouble:
            raise self._trouble
        return RecordsCommitment(self._tree.root(), self._longest_pass)


class _SizedCommittedStream(CommittedStream):
    def __len__(self) -> int:
        return len(self._stream)


@contextmanager
def fixed_randomness() -> Iterator[None]:
    """Seeds the global generators, and afterwards puts those of the CPU back as they were."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_everything(0)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def tensors_behind(dataset: Any) -> tuple[torch.Tensor, ...]:
    """The dense tensors of a `TensorDataset`, or of a subset of one. Any other data set has none."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    tensors = tuple(dataset.tensors) if type(dataset) is TensorDataset else ()
    dense = all(type(tensor) is torch.Tensor and tensor.layout == torch.strided for tensor in tensors)
    return tensors if dense else ()


def encoded(value: Any, depth: int = 0) -> Iterator[bytes | memoryview]:
    """Yields bytes that no other value gives: each part's kind and size, and then its contents."""
    if depth > _DEEPEST:
        raise NotCommittable("a record is nested too deeply, or contains itself")
    if isinstance(value, torch.Tensor):
        yield f"tensor {value.dtype} {tuple(value.shape)};".encode()
        yield _bytes_of(value)
    elif isinstance(value, str | bytes | PurePath):
        text = value if isinstance(value, bytes) else str(value).encode("utf-8", "surrogatepass")
        yield f"{'bytes' if isinstance(value, bytes) else 'text'} {len(text)};".encode() + text
    elif value is None or isinstance(value, bool | int | float | complex):
        yield f"number {value};".encode()
    elif isinstance(value, Mapping | list | tuple):
        yield f"{'map' if isinstance(value, Mapping) else 'list'} {len(value)};".encode()
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from encoded(part, depth + 1)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield f"array {array.dtype} {array.shape};".encode()
        yield from encoded(array.tolist() if array.dtype.hasobject else array.tobytes(), depth + 1)
    elif hasattr(value, "__dict__") and not callable(value):
        yield f"object {type(value).__name__};".encode()
        yield from encoded(vars(value), depth + 1)
    else:
        raise NotCommittable(f"a record holds a {type(value).__name__}; use tensors, arrays, numbers and text")


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    try:
        dense = tensor.detach().to_dense().resolve_conj().cpu()
        flat = dense.reshape(-1)
        if flat.stride(0) != 1:
            flat = flat.clone(memory_format=torch.contiguous_format)
        return flat.view(torch.uint8).numpy().data
    except (RuntimeError, TypeError) as error:
        log.debug("%s", error)
        raise NotCommittable(f"a record holds a tensor whose values cannot be read ({type(error).__name__})") from error


def _in_order(dataset: Any) -> Iterator[tuple[Any, int]]:
    """Yields each record with the count 1 or, from plain tensors, each batch with its size."""
    tensors = tensors_behind(dataset)
    if not tensors or not len(dataset):
        for index in range(len(dataset)):
            yield dataset[index], 1
        return
    record_bytes = sum(tensor[0].nbytes for tensor in tensors) or 1
    size = min(RECORDS_PER_LEAF, max(1, _BYTES_AT_ONCE // record_bytes))
    for batch in batches_of(dataset, list(torch.arange(len(dataset)).split(size)), None):
        yield batch, len(batch[0])
