"""The agreement's commitment to the validation set, which rounding on another processor does not break.

Floats are rounded to a grid and then hashed. A value on a grid line could round either way, so the owner shifts the
grid of each block of values until its lines lie in the widest gap between them, and the agreement holds the shifts.
The hash still binds every value to within one step, and everything that is not a float exactly.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedledger.protocol.agreement import Agreement
from fedledger.protocol.document import NO_HASH, from_hex, to_hex
from fedledger.protocol.layout import Array, flat
from fedledger.training import state_dict
from fedledger.training.task import Task

_BATCH = 128
# The grid is even in asinh(value / scale): a step is 0.8% of a large value, and 0.8% of the scale near zero.
_STEP = 2**-7
_BLOCK = 1024
_MOST_BLOCKS = 2**14
_SHIFTS = 2**16


@dataclass(frozen=True)
class Fingerprint:
    """The agreement's `validation` and `validation_grid`."""

    hash: str
    grid: str | None


def validation_fingerprint(task: Task) -> Fingerprint:
    """Commits to the task's validation set, for a new agreement."""
    if not task.has("validation_dataset"):
        return Fingerprint(NO_HASH, None)
    grid = _Grid(None)
    return Fingerprint(_hash(task, grid.rounded), to_hex(bytes(grid.chosen)))


def is_agreed_validation(task: Task, agreement: Agreement) -> bool:
    """Whether the task gives the agreed validation set. An agreement without a grid holds a hash of every bit."""
    if agreement.validation_grid is None:
        return validation_hash(task) == agreement.validation
    return _hash(task, _Grid(from_hex(agreement.validation_grid)).rounded) == agreement.validation


def validation_hash(task: Task) -> str:
    """The hash of every bit of the validation set, as agreements of protocol 1 hold it."""
    return _hash(task, _exact)


class _Grid:
    """Rounds one part of a batch after another. Without `recorded` shifts it chooses them, and notes them."""

    def __init__(self, recorded: bytes | None) -> None:
        self._recorded = recorded
        self.chosen = bytearray()

    def rounded(self, part: object) -> Iterator[bytes]:
        if isinstance(part, float | np.floating):
            part = np.array([part])
        if not isinstance(part, np.ndarray) or part.dtype.kind not in "fc" or not part.size:
            yield from _exact(part)
            return
        yield f"{part.dtype}{part.shape}".encode()
        values = flat(part)
        scale = 2.0 ** -self._setting(lambda: _halvings(values))
        size = max(_BLOCK, -(-len(values) // _MOST_BLOCKS))
        for start in range(0, len(values), size):
            yield self._rounded_block(values[start : start + size].astype(np.float64) / scale)

    def _rounded_block(self, values: Array) -> bytes:
        steps = np.arcsinh(values) / _STEP
        shift = self._setting(lambda: _widest_gap(steps[np.isfinite(steps)]))
        cells = np.nan_to_num(np.floor(steps - shift / _SHIFTS), nan=2**30, posinf=2**29, neginf=-(2**29))
        return cells.astype("<i4").tobytes()

    def _setting(self, choose: Callable[[], int]) -> int:
        """The next number that fixes the grid. A set that needs more than were recorded is another set anyway."""
        if self._recorded is None:
            setting = choose()
        else:
            setting = int.from_bytes(self._recorded[len(self.chosen) : len(self.chosen) + 2], "little")
        self.chosen += setting.to_bytes(2, "little")
        return setting


def _halvings(values: Array) -> int:
    """The scale is 1, or for smaller data the power of two next above its largest value."""
    largest = np.abs(values, where=np.isfinite(values), out=np.zeros_like(values)).max()
    return min(max(0, -int(np.frexp(largest)[1])), 100)


def _widest_gap(steps: Array) -> int:
    """The shift that puts the grid's lines furthest from all of these values."""
    if not len(steps):
        return 0
    places = np.sort(steps % 1)
    gaps = np.diff(places, append=places[0] + 1)
    widest = gaps.argmax()
    return round(float(places[widest] + gaps[widest] / 2) * _SHIFTS) % _SHIFTS


def _hash(task: Task, encode: Callable[[object], Iterator[bytes]]) -> str:
    dataset = task.shared_dataset("validation_dataset")
    if dataset is None:
        return NO_HASH
    digest = hashlib.sha256()
    with task.user_code("reading validation_dataset()"):
        for batch in task.batches(dataset, _BATCH):
            for part in _parts(batch):
                for data in encode(part):
                    digest.update(data)
    return to_hex(digest.digest())


def _exact(part: object) -> Iterator[bytes]:
    if isinstance(part, np.ndarray):
        yield f"{part.dtype}{part.shape}".encode() + part.tobytes()
    else:
        yield repr(part).encode()


def _parts(batch: Any) -> Iterator[object]:
    """A batch's arrays and plain values, in a fixed order."""
    if isinstance(batch, torch.Tensor):
        yield state_dict.master(batch)
    elif isinstance(batch, np.ndarray):
        yield batch
    elif isinstance(batch, Mapping):
        yield from _parts([(str(key), batch[key]) for key in sorted(batch, key=str)])
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from _parts(item)
    elif hasattr(batch, "__dict__"):
        yield from _parts(vars(batch))
    else:
        yield batch
