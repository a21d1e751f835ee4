"""How many threads torch uses."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from fedledger.protocol.layout import Weights

_SMALL_MODEL = 1_000_000


@contextmanager
def one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def threads_for(weights: Weights) -> AbstractContextManager[None]:
    """A small model gains little from threads, and on a busy machine their spinning slows it several times over."""
    return one_thread() if sum(array.size for array in weights.values()) < _SMALL_MODEL else nullcontext()
