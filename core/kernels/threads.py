"""Spreads a kernel over the cores. Chunks are independent, so the split never changes a result."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import TypeVar

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

from fedledger.protocol.update import Updates

Result = TypeVar("Result")

# Below this many values, starting a thread costs more than it saves.
_VALUES_PER_THREAD = 2**21
_MAPPED_VALUES = 2**25


def in_stretches(work: Callable[[int, int], Result], items: range, size: int, passes: int = 1) -> list[Result]:
    """Calls `work(first, stop)` on stretches of `items`, on as many threads as `size` values are worth.

    Each thread takes `passes` stretches.
    """
    threads = max(1, min(numba.config.NUMBA_NUM_THREADS, len(items), size // _VALUES_PER_THREAD))  # type: ignore[attr-defined]
    if threads * passes == 1:
        return [work(items.start, items.stop)]
    cuts = np.linspace(items.start, items.stop, threads * passes + 1).astype(int).tolist()
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, cuts[:-1], cuts[1:]))


def over_chunks(work: Callable[[int, int], Result], chunks: range, updates: Updates) -> list[Result]:
    """Calls `work(first, stop)` on stretches of `chunks`. Of mapped updates, only a stretch is in memory at a time."""
    values = len(updates) * updates.layout.size * len(chunks) // updates.layout.chunks

    def work_and_release(first: int, stop: int) -> Result:
        result = work(first, stop)
        updates.release()
        return result

    return in_stretches(work_and_release, chunks, values, 1 + values // _MAPPED_VALUES if updates.mapping else 1)


def one_blas_thread() -> AbstractContextManager[object]:
    """Holds BLAS to one thread. In many small matrix products its threads would mostly wait for each other."""
    limited: AbstractContextManager[object] = _pools().limit(limits=1, user_api="blas")
    return limited


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()
