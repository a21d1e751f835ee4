"""Spreads a kernel over the cores. Chunks are independent, so the split never changes a result."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from itertools import pairwise
from typing import TypeVar

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

# Below this many values, starting a thread costs more than it saves.
_VALUES_PER_THREAD = 2**21


def over_chunks(work: Callable[[int, int], Result], chunks: range, values: int) -> list[Result]:
    """Calls `work(first, stop)` on stretches of `chunks`, which hold `values` values over all rows."""
    threads = min(numba.config.NUMBA_NUM_THREADS, len(chunks), values // _VALUES_PER_THREAD)  # type: ignore[attr-defined]
    if threads <= 1:
        return [work(chunks.start, chunks.stop)]
    bounds = np.linspace(chunks.start, chunks.stop, threads + 1).astype(int).tolist()
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda stretch: work(*stretch), pairwise(bounds)))


def one_blas_thread() -> AbstractContextManager[object]:
    """For many small matrix products, where the library's own threads would mostly wait for each other."""
    limited: AbstractContextManager[object] = _pools().limit(limits=1, user_api="blas")
    return limited


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()
