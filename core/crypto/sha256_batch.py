"""SHA-256 of many short messages at once, such as a Merkle tree's leaves.

A Python call for each KiB costs as much as its hash. So a large batch is hashed in a compiled loop, on every core, by
the same OpenSSL that `hashlib` calls. A small batch is not worth loading that loop for.
"""

from hashlib import sha256
from itertools import pairwise

import numpy as np

from fedledger.protocol.layout import Array

DIGEST_SIZE = 32
_NATIVE_FROM = 128


def digests(heads: Array, body: Array, bounds: Array) -> Array:
    """Row `i` is the SHA-256 of `heads[i]` followed by `body[bounds[i] : bounds[i + 1]]`. All but `bounds` is uint8."""
    if len(bounds) != len(heads) + 1 or bounds[0] < 0 or bounds[-1] > len(body) or (bounds[1:] < bounds[:-1]).any():
        raise ValueError("the bounds do not cut the body into one message for each head")
    if len(heads) >= _NATIVE_FROM:
        from fedledger.crypto import openssl_loop

        if openssl_loop.AVAILABLE:
            return openssl_loop.digests(heads, body, bounds)
    joined, width, data = heads.tobytes(), heads.shape[1], np.ascontiguousarray(body).data
    found = [
        sha256(joined[row * width : (row + 1) * width] + data[start:stop]).digest()
        for row, (start, stop) in enumerate(pairwise(bounds.tolist()))
    ]
    return np.frombuffer(b"".join(found), np.uint8).reshape(-1, DIGEST_SIZE)
