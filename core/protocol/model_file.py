"""Weights as files and as a Merkle root over the same chunks as an update."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from fedledger.crypto import merkle
from fedledger.errors import Malformed
from fedledger.protocol.document import to_hex
from fedledger.protocol.layout import CHUNK, Layout, Tensor, Weights, flat


def model_hash(layout: Layout, weights: Weights) -> str:
    """Returns the Merkle root of a model's chunks, which the chain holds."""
    return to_hex(merkle.root(merkle.leaves(model_chunks(layout, weights))))


def model_chunks(layout: Layout, weights: Weights) -> Iterator[bytes]:
    """Yields each chunk's kind and bytes. Raises `Malformed` if the weights do not fit the layout."""
    for tensor in layout.tensors:
        array = weights.get(tensor.name)
        if array is None or array.shape != tensor.shape or array.dtype != tensor.dtype:
            raise Malformed(f"it has no {tensor.dtype} tensor {tensor.name} of shape {list(tensor.shape)}")
        values, kind = flat(array), chunk_kind(tensor)
        for start in range(0, len(values), CHUNK):
            yield kind + values[start : start + CHUNK].data


def chunk_kind(tensor: Tensor) -> bytes:
    """Returns the bytes that start a tensor's chunks.

    Role, number kind and width. An opened chunk thus tells a contract how it must be combined.
    """
    dtype = np.empty(0, tensor.dtype).real.dtype
    return f"{tensor.role[0]}{dtype.kind}".encode() + bytes([dtype.itemsize])


def encode_weights(weights: Weights) -> bytes:
    """Returns named arrays as a safetensors file."""
    # The library writes an array's memory as it lies, whatever its strides.
    return safetensors.numpy.save({name: np.require(array, requirements="C") for name, array in weights.items()})


def decode_weights(data: bytes) -> Weights:
    """Reads a safetensors file, or raises `Malformed`."""
    try:
        return safetensors.numpy.load(data)
    except (SafetensorError, KeyError, TypeError) as error:
        raise Malformed(f"not a safetensors file of master weights ({error})") from None


def pack(parts: dict[str, bytes]) -> bytes:
    """Named byte strings, as a safetensors file."""
    return encode_weights({name: np.frombuffer(part, np.uint8) for name, part in parts.items()})


def unpack(packed: bytes) -> dict[str, bytes]:
    """Reads what `pack` wrote."""
    return {name: array.tobytes() for name, array in decode_weights(packed).items()}


def read_weights(path: Path) -> Weights:
    """Reads a safetensors file from disk."""
    return decode_weights(path.read_bytes())


def same_bits(first: Weights, second: Weights) -> bool:
    """Whether two sets of arrays have the same names, types, shapes and bytes."""

    def described(weights: Weights) -> dict[str, object]:
        return {name: (array.dtype, array.shape) for name, array in weights.items()}

    return described(first) == described(second) and all(
        array.tobytes() == second[name].tobytes() for name, array in first.items()
    )
