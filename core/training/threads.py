"""How many threads torch uses."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from fedledger.protocol.layout import Weights

_SMALL_MODEL = 1_000_000


@contextmanager
def one_thread() -> Iterator[None]:
    """Holds torch to one thread, on which its results do not depend on the number of cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def threads_for(weights: Weights) -> AbstractContextManager[None]:
    """Holds torch to one thread for a small model, which spinning threads slow severalfold on a busy machine."""
    return one_thread() if sum(array.size for array in weights.values()) < _SMALL_MODEL else nullcontext()
