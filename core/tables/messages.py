"""Requests and replies, which are named arrays, and documents as arrays."""

import hashlib
from typing import TypeVar

import numpy as np

from fedledger.errors import Malformed
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array, Weights
from fedledger.protocol.model_file import encode_weights

# The most bytes of one reply, and the size at which work is cut into several steps.
LARGEST_MESSAGE = 2**28
STEP_BYTES = 2**24

Kind = TypeVar("Kind", bound=Document)


def bytes_array(data: bytes) -> Array:
    """Returns bytes as an array."""
    return np.frombuffer(data, np.uint8)


def document_array(document: Document) -> Array:
    """Returns a document's JSON as an array."""
    return bytes_array(document.encode())


def document_in(arrays: Weights, name: str, kind: type[Kind]) -> Kind:
    """Returns the document that one of the arrays holds."""
    return kind.decode(array_in(arrays, name, np.uint8, None).tobytes())


def array_in(arrays: Weights, name: str, dtype: type[np.generic], *shape: int | None) -> Array:
    """Returns an array of another party's, once it has this type and shape. None stands for any length."""
    array = arrays.get(name)
    if array is None or array.dtype != dtype or array.ndim != len(shape):
        raise Malformed(f"a message lacks its array {name!r}")
    if any(wanted not in (None, length) for wanted, length in zip(shape, array.shape, strict=True)):
        raise Malformed(f"the array {name!r} of a message has the wrong shape")
    return array


def digest_of(arrays: Weights, label: str = "") -> bytes:
    """Returns the SHA-256 hash of a label and some named arrays."""
    return hashlib.sha256(label.encode() + b"\0" + encode_weights(arrays)).digest()
