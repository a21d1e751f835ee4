"""Weights as files and as a Merkle root over the same chunks as an update."""

from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from fedledger.crypto import merkle
from fedledger.crypto.merkle import SALT_SIZE, Opening
from fedledger.errors import Malformed
from fedledger.protocol.document import sha256, to_hex
from fedledger.protocol.layout import CHUNK, Array, Layout, Tensor, Weights, flat


def model_hash(layout: Layout, weights: Weights) -> str:
    """Returns the Merkle root of a model's chunks, which the chain holds."""
    if not layout.tensors:
        return sha256(encode_weights(weights))
    return to_hex(merkle.root(model_leaves(layout, weights)))


def model_leaves(layout: Layout, weights: Weights) -> Array:
    """Returns the hash of each chunk's kind and bytes. Raises `Malformed` if the weights do not fit the layout."""
    leaves = [merkle.as_rows([])]
    for tensor, values, chunks in layout.spans():
        array = weights.get(tensor.name)
        if array is None or array.shape != tensor.shape or array.dtype != tensor.dtype:
            raise Malformed(f"it has no {tensor.dtype} tensor {tensor.name} of shape {list(tensor.shape)}")
        starts = layout.starts[chunks.start : chunks.stop + 1] - values.start
        kinds = np.frombuffer(chunk_kind(tensor), np.uint8)[None].repeat(len(starts) - 1, axis=0)
        leaves.append(merkle.chunk_leaves(kinds, flat(array), starts, chunks.start))
    return np.concatenate(leaves)


def open_model(layout: Layout, weights: Weights, chunk: int) -> Opening:
    """Returns one chunk of a model with its Merkle proof, for a fraud proof."""
    tensor, _, chunks = next(span for span in layout.spans() if chunk < span[2].stop)
    start = (chunk - chunks.start) * CHUNK
    payload = chunk_kind(tensor) + flat(weights[tensor.name])[start : start + CHUNK].tobytes()
    return Opening(chunk, bytes(SALT_SIZE), payload, merkle.proof(model_leaves(layout, weights), chunk))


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
    return first.keys() == second.keys() and all(
        array.dtype == second[name].dtype
        and array.shape == second[name].shape
        and np.array_equal(_words(array), _words(second[name]))
        for name, array in first.items()
    )


def _words(array: Array) -> Array:
    values = flat(array)
    return values.view(f"u{values.itemsize}")
