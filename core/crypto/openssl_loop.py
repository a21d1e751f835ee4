"""Calls OpenSSL's SHA-256 from a compiled loop, without Python's lock. `sha256_batch` is the way to use it."""

import _hashlib
import ctypes
import logging
from typing import Any

import numpy as np
from numba import njit

from fedledger.crypto.sha256_batch import DIGEST_SIZE
from fedledger.kernels.threads import in_stretches
from fedledger.protocol.layout import Array

log = logging.getLogger(__name__)

# Each function's count of arguments, all pointers or sizes. OpenSSL's newer interface allocates for each hash.
_FUNCTIONS = {"SHA256_Init": 1, "SHA256_Update": 3, "SHA256_Final": 2}
# Room for a SHA256_CTX, which takes 14.
_CONTEXT_WORDS = 64


def _load() -> list[Any]:
    """The functions, or none where Python keeps its OpenSSL to itself, as on Windows and in static builds."""
    try:
        library = ctypes.CDLL(_hashlib.__file__)
        return [
            ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * count)((name, library))
            for name, count in _FUNCTIONS.items()
        ]
    except (AttributeError, OSError) as error:
        log.info("this Python does not expose its OpenSSL, so large models take twice as long to hash (%s)", error)
        return []


_OPENSSL = _load()
AVAILABLE = bool(_OPENSSL)


def digests(heads: Array, body: Array, bounds: Array) -> Array:
    """As `sha256_batch.digests`, which has checked the bounds."""
    heads, body, bounds = map(np.ascontiguousarray, (heads, body, bounds))
    found = np.empty((len(heads), DIGEST_SIZE), np.uint8)
    start, update, finish = _OPENSSL

    def work(first: int, stop: int) -> bool:
        context, stretch = np.zeros(_CONTEXT_WORDS, np.uint64), slice(first, stop)
        return _hash_each(
            start, update, finish, context, heads[stretch], body, bounds[first : stop + 1], found[stretch]
        )

    if not all(in_stretches(work, range(len(heads)), heads.size + len(body))):
        raise RuntimeError("OpenSSL could not compute a SHA-256 hash")
    return found


@njit(cache=True, nogil=True)
def _hash_each(
    start: Any, update: Any, finish: Any, context: Array, heads: Array, body: Array, bounds: Array, out: Array
) -> bool:
    width, succeeded = heads.shape[1], 1
    for row in range(len(heads)):
        succeeded &= start(context.ctypes.data)
        succeeded &= update(context.ctypes.data, heads.ctypes.data + np.uintp(row * width), width)
        succeeded &= update(
            context.ctypes.data, body.ctypes.data + np.uintp(bounds[row]), bounds[row + 1] - bounds[row]
        )
        succeeded &= finish(out.ctypes.data + np.uintp(row * DIGEST_SIZE), context.ctypes.data)
    return succeeded == 1
