"""How many threads torch, BLAS and OpenMP use."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache

import torch
from threadpoolctl import ThreadpoolController

from fedledger.protocol.layout import Weights

_SMALL_MODEL = 1_000_000


@contextmanager
def one_thread() -> Iterator[None]:
    """Holds torch, BLAS and OpenMP to one thread, on which results do not depend on the number of cores."""
    before = torch.get_num_threads()
    with _pools(len(sys.modules)).limit(limits=1):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)


@lru_cache(maxsize=1)
def _pools(modules: int) -> ThreadpoolController:
    """The loaded libraries' thread pools. Finding them is slow, so it is done again only after an import."""
    return ThreadpoolController()


def threads_for(weights: Weights) -> AbstractContextManager[None]:
    """Holds torch to one thread for a small model, which spinning threads slow severalfold on a busy machine."""
    return one_thread() if sum(array.size for array in weights.values()) < _SMALL_MODEL else nullcontext()
