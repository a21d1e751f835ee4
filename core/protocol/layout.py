"""How a model's tensors line up as one vector, and how that vector is cut into chunks."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedledger.protocol.document import Document

CHUNK = 512
FEATURE_MEAN = "feature_mean"
FEATURE_VARIANCE = "feature_variance"

Array = NDArray[Any]
Weights = dict[str, Array]


class Tensor(Document):
    """One named array of the model. `dtype` is that of the master copy: float32 for every narrower float."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Literal["parameter", "buffer", "variance"]

    @property
    def size(self) -> int:
        """Its count of real numbers. A complex value is two."""
        return math.prod(self.shape) * (2 if np.dtype(self.dtype).kind == "c" else 1)

    @property
    def discrete(self) -> bool:
        """Whether it holds integers or booleans."""
        return np.dtype(self.dtype).kind in "biu"


class Layout(Document):
    """The tensors that change, parameters first. A chunk never spans two tensors."""

    tensors: tuple[Tensor, ...]

    def spans(self) -> Iterator[tuple[Tensor, slice, slice]]:
        """Each tensor with its stretch of the vector and its stretch of the chunks."""
        value = chunk = 0
        for tensor in self.tensors:
            chunks = -(-tensor.size // CHUNK)
            yield tensor, slice(value, value + tensor.size), slice(chunk, chunk + chunks)
            value, chunk = value + tensor.size, chunk + chunks

    @cached_property
    def starts(self) -> Array:
        """Where each chunk starts, then where the last one ends."""
        starts = [np.arange(values.start, values.stop, CHUNK) for _, values, _ in self.spans()]
        return np.concatenate([*starts, [self.size]]).astype(np.int64)

    @cached_property
    def size(self) -> int:
        """The length of the vector."""
        return sum(tensor.size for tensor in self.tensors)

    @property
    def chunks(self) -> int:
        """The number of chunks."""
        return len(self.starts) - 1

    @cached_property
    def parameter_chunks(self) -> int:
        """The number of chunks that hold parameters."""
        return max((chunks.stop for t, _, chunks in self.spans() if t.role == "parameter"), default=0)

    @property
    def parameter_size(self) -> int:
        """The length of the parameters' part of the vector."""
        return int(self.starts[self.parameter_chunks])

    @property
    def features(self) -> Tensor | None:
        """The buffer that holds the federation's mean of each input feature."""
        buffers = (tensor for tensor in self.tensors if tensor.role == "buffer")
        return next((buffer for buffer in buffers if buffer.name.split(".")[-1] == FEATURE_MEAN), None)

    def spread(self, per_chunk: Array) -> Array:
        """Repeats a value for each of the first chunks over that chunk's coordinates."""
        return np.repeat(per_chunk, np.diff(self.starts[: per_chunk.shape[-1] + 1]), axis=-1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.tensors == other.tensors


# The layout of a model that grows, such as a forest. It fixes no arrays, and no update has it.
ANY_ARRAYS = Layout(tensors=())


def flat(array: Array) -> Array:
    """A tensor as a vector of real numbers."""
    values = np.ascontiguousarray(array).reshape(-1)
    return values.view(values.real.dtype)


def parameters_of(layout: Layout, weights: Weights) -> Array:
    """Returns a model's parameters as one float32 vector."""
    return np.concatenate(
        [flat(weights[tensor.name]) for tensor in layout.tensors if tensor.role == "parameter"], dtype=np.float32
    )


def apply_delta(layout: Layout, weights: Weights, change: Array) -> Weights:
    """The weights with a vector of floats added to the parameters."""
    result = dict(weights)
    for tensor, values, _ in layout.spans():
        if tensor.role == "parameter":
            old = flat(weights[tensor.name])
            result[tensor.name] = (old + change[values]).astype(old.dtype).view(tensor.dtype).reshape(tensor.shape)
    return result
