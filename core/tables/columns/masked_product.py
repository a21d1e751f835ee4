"""The product with a third party, which is the aggregator. All arithmetic is modulo 2 ** 64.

The peer sends its matrix M once, as E = M - A, where the third party can derive the random A. Each round the holder
sends its vectors v as u = v - r, where the third party can derive the fresh r. For each group the peer sends
M'u + z and the third party A'r - z, with a fresh z that those two share. The holder adds E'r, and has M'v.

The third party learns the groups. It never sees E or u, which travel sealed; with either site's help it could read
the other's data.
"""

import secrets
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedledger.crypto.csprng import Csprng
from fedledger.crypto.seeds import derive
from fedledger.errors import BadInput, Malformed
from fedledger.protocol.layout import Array, Weights
from fedledger.storage.atomic import write_durably
from fedledger.tables.columns.product import DenseMatrix, Matrix, RowGroups
from fedledger.tables.messages import STEP_BYTES, array_in, bytes_array
from fedledger.tables.peers import Post

MAX_MATRIX_BYTES = 2**30


def matrix_pieces(rows: int, width: int) -> list[tuple[int, int]]:
    """Returns where each piece of a matrix starts and stops. Raises `BadInput` if it is too large to hold."""
    if 8 * rows * width > MAX_MATRIX_BYTES:
        raise BadInput(
            f"table.third_party: a masked matrix of {rows} rows and {width} bins or columns takes "
            f"{8 * rows * width >> 20} MiB, and the limit is {MAX_MATRIX_BYTES >> 20}; lower bins, or do without"
        )
    length = max(1, STEP_BYTES // (8 * width))
    return [(first, min(rows, first + length)) for first in range(0, rows, length)]


def masked_piece(matrix: Matrix, seed: bytes, piece: int) -> Weights:
    """Returns one piece of E, for the peer to seal."""
    first, stop = matrix_pieces(*matrix.shape)[piece]
    return {"piece": matrix.rows(first, stop) - _random(derive(seed, piece), stop - first, matrix.shape[1])}


class MaskedMatrices:
    """The holder's copies of its peers' masked matrices. They are kept on disk, since each is sent only once."""

    def __init__(self, folder: Path, rows: int) -> None:
        self._folder = folder
        self._rows = rows
        self._loaded: dict[int, DenseMatrix] = {}

    def keep(self, peer: int, piece: int, parcel: Weights) -> None:
        """Stores one piece."""
        self._loaded.pop(peer, None)
        write_durably(self._folder / f"{peer}-{piece}", array_in(parcel, "piece", np.int64, None, None).tobytes())

    def of(self, peer: int, width: int) -> DenseMatrix:
        """Returns a peer's whole matrix."""
        if peer not in self._loaded:

            def read(piece: int, length: int) -> Array:
                return np.fromfile(self._folder / f"{peer}-{piece}", np.int64).reshape(length, width)

            self._loaded[peer] = _assembled(self._rows, width, read)
        return self._loaded[peer]


class MaskedVectors:
    """The holder's side."""

    def __init__(self, vectors: Array, matrices: MaskedMatrices) -> None:
        self._seed = secrets.token_bytes(32)
        self._masks = _random(self._seed, *vectors.shape)
        self._vectors = vectors
        self._matrices = matrices

    def offer(self) -> Weights:
        """Returns u."""
        return {"vectors": self._vectors - self._masks}

    def announce(self, post: Post, peer: int, groups: RowGroups) -> None:
        """Gives the third party the groups, and the seed of r."""
        sizes = np.array([groups.count, self._vectors.shape[2]])
        post.send_to_third_party(
            peer, {"vector_seed": bytes_array(self._seed), "groups": groups.of_row, "sizes": sizes}
        )

    def open(self, post: Post, peer: int, groups: RowGroups, width: int) -> Array:
        """Adds the three shares."""
        sums = self._matrices.of(peer, width).times(self._masks, groups)
        for parcel in (post.take(peer), post.take_from_third_party(peer)):
            sums += array_in(parcel, "share", np.int64, *sums.shape)
        return sums


class MaskedAnswers:
    """The peer's side. `seed` is that of A."""

    def __init__(self, offer: Weights, seed: bytes) -> None:
        self._offer = offer
        self._seed = seed

    def answer(self, post: Post, holder: int, matrix: Matrix, groups: RowGroups) -> None:
        """Sends its share to the holder, and the seeds of A and z to the third party."""
        components = None if isinstance(matrix, DenseMatrix) else 2
        sums = matrix.times(array_in(self._offer, "vectors", np.int64, *groups.of_row.shape, components), groups)
        fresh = secrets.token_bytes(32)
        post.send(holder, {"share": sums + _random(fresh, *sums.shape)})
        seeds = {"matrix_seed": bytes_array(self._seed), "share_seed": bytes_array(fresh)}
        post.send_to_third_party(holder, seeds | {"shape": np.array(matrix.shape)})


def mediate(from_holder: Weights, from_peer: Weights) -> Weights:
    """The third party's side: returns A'r - z, for the holder."""
    rows, width = array_in(from_peer, "shape", np.int64, 2).tolist()
    count, components = array_in(from_holder, "sizes", np.int64, 2).tolist()
    of_row = array_in(from_holder, "groups", np.int32, None, rows)
    largest = 8 * max(rows * width, count * width * components, of_row.size * components)
    if (
        min(rows, width, count, components) < 1
        or largest > MAX_MATRIX_BYTES
        or not -1 <= of_row.min() <= of_row.max() < count
    ):
        raise Malformed("the two sites' parcels to the third party do not fit together")
    matrix_seed, share_seed = (
        array_in(from_peer, name, np.uint8, 32).tobytes() for name in ("matrix_seed", "share_seed")
    )
    masks = _random(array_in(from_holder, "vector_seed", np.uint8, 32).tobytes(), *of_row.shape, components)
    sums = _random_matrix(matrix_seed, rows, width).times(masks, RowGroups(of_row, count))
    return {"share": sums - _random(share_seed, *sums.shape)}


@lru_cache(maxsize=4)
def _random_matrix(seed: bytes, rows: int, width: int) -> DenseMatrix:
    return _assembled(rows, width, lambda piece, length: _random(derive(seed, piece), length, width))


def _assembled(rows: int, width: int, piece_of: Callable[[int, int], Array]) -> DenseMatrix:
    values = np.empty((rows, width), np.int64)
    for piece, (first, stop) in enumerate(matrix_pieces(rows, width)):
        values[first:stop] = piece_of(piece, stop - first)
    return DenseMatrix(values)


def _random(seed: bytes, *shape: int) -> Array:
    return Csprng(seed).words(int(np.prod(shape))).view(np.int64).reshape(shape).copy()
