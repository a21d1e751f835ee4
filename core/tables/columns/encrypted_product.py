"""The product between two sites alone, under Okamoto-Uchiyama encryption by the HEU library.

The holder packs a row's components into one plaintext and encrypts it. The peer adds the ciphertexts up, and
re-randomises the sums. Only the holder can decrypt them.
"""

import importlib
import itertools
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fedledger.errors import BadInput, Malformed
from fedledger.protocol.layout import Array, Weights
from fedledger.protocol.model_file import pack, unpack
from fedledger.storage.atomic import write_durably
from fedledger.tables.columns.product import DenseMatrix, Matrix, OneHotBins, RowGroups
from fedledger.tables.messages import LARGEST_MESSAGE, array_in, bytes_array
from fedledger.tables.peers import Post

# The modulus is p * p * q, so at 2,048 bits its primes are small enough for its strength to be disputed.
KEY_BITS = 3072
_SLOT_BITS = 64
# A plaintext has a third of the key's bits. The rest of those stay empty, so that a forged sum is out of range.
_SLOTS = 12
_LOW_PART = 2**9


def heu() -> ModuleType:
    """Returns the library, or raises `BadInput` with the remedy."""
    try:
        importlib.import_module("heu.numpy")
    except ImportError:
        raise BadInput(
            "table.split: between two parties it needs the library sf-heu; run pip install '.[columns]' in the "
            "checkout, or set third_party = true in [table]"
        ) from None
    return importlib.import_module("heu")


def require_sendable(outputs: int, rows: int, components: int) -> None:
    """Refuses vectors whose ciphertexts would not fit in one message."""
    needed = outputs * rows * -(-components // _SLOTS) * (KEY_BITS // 8 + 16)
    if needed > LARGEST_MESSAGE:
        raise BadInput(
            f"table.split: the ciphertexts of {rows} shared rows would take {needed >> 20} MiB a round, and the limit "
            f"is {LARGEST_MESSAGE >> 20}; use fewer rows, or set third_party = true in [table]"
        )


def key_pair(path: Path) -> Any:
    """Returns the site's key pair, which is made and stored the first time."""
    phe = heu().phe
    if not path.is_file():
        kit = phe.setup(phe.SchemaType.OU, KEY_BITS)
        write_durably(path, pack({"public": kit.public_key().serialize(), "secret": kit.secret_key().serialize()}))
    stored = unpack(path.read_bytes())
    kit = phe.setup(phe.PublicKey.load_from(stored["public"]), phe.SecretKey.load_from(stored["secret"]))
    return heu().numpy.HeKit(kit)


class EncryptedVectors:
    """The holder's side."""

    def __init__(self, vectors: Array, kit: Any) -> None:
        self._kit = kit
        self._components = vectors.shape[2]
        self._offer = {"key": bytes_array(kit.public_key().serialize())}
        for block, first in enumerate(range(0, self._components, _SLOTS)):
            slots = vectors.reshape(-1, self._components)[:, first : first + _SLOTS].astype(object)
            packed = sum(slots[:, slot] << (_SLOT_BITS * slot) for slot in range(slots.shape[1]))
            self._offer[f"block/{block}"] = bytes_array(kit.encryptor().encrypt(kit.array(packed)).serialize())

    def offer(self) -> Weights:
        """Returns the public key, and the ciphertexts of each block of components."""
        return self._offer

    def announce(self, post: Post, peer: int, groups: RowGroups) -> None:
        """Nobody else needs to know."""

    def open(self, post: Post, peer: int, groups: RowGroups, width: int) -> Array:
        """Decrypts the sums. One out of range is refused, since its plaintext could give the key away."""
        parcel = post.take(peer)
        filled = array_in(parcel, "filled", np.bool_, groups.count, width)
        sums = np.zeros((groups.count, width, self._components), np.int64)
        for block, first in enumerate(range(0, self._components, _SLOTS)):
            slots = range(first, min(first + _SLOTS, self._components))
            try:
                opened = self._kit.decryptor().decrypt_in_range(_ciphertexts(parcel, block), _SLOT_BITS * len(slots))
            except (RuntimeError, heu().phe.PheRuntimeError):
                raise Malformed(f"node {peer} sent something that is no sum of the ciphertexts") from None
            packed = opened.to_numpy().reshape(-1)
            for slot in slots:
                lowest = (packed + 2 ** (_SLOT_BITS - 1)) % 2**_SLOT_BITS - 2 ** (_SLOT_BITS - 1)
                sums[filled, slot] = lowest
                packed = (packed - lowest) >> _SLOT_BITS
        return sums


class EncryptedAnswers:
    """The peer's side."""

    def __init__(self, offer: Weights) -> None:
        try:
            key = heu().phe.PublicKey.load_from(array_in(offer, "key", np.uint8, None).tobytes())
            self._kit = heu().numpy.setup(key)
            self._blocks = [_ciphertexts(offer, block) for block in range(len(offer) - 1)]
        except (RuntimeError, heu().phe.PheRuntimeError):
            raise Malformed("the parcel holds no public key and ciphertexts") from None

    def answer(self, post: Post, holder: int, matrix: Matrix, groups: RowGroups) -> None:
        """Sends the encrypted sums. Those of no rows are left out, as their Hessian of zero would show anyway."""
        if any(block.size != groups.of_row.size for block in self._blocks):
            raise Malformed("the ciphertexts are not one for each row")
        evaluator = self._kit.evaluator()
        if isinstance(matrix, DenseMatrix):
            filled = np.ones((1, matrix.shape[1]), bool)
            members, factors, columns = _buckets(matrix)
            buckets = (evaluator.batch_select_sum(block, members) for block in self._blocks)
            sums = [
                evaluator.batch_select_sum(evaluator.mul(own, self._kit.array(factors)), columns) for own in buckets
            ]
        else:
            filled, members = _members(matrix, groups)
            sums = [evaluator.batch_select_sum(block, members) for block in self._blocks]
        parcel = {"filled": filled}
        for block, total in enumerate(sums):
            zeros = self._kit.encryptor().encrypt(self._kit.array(np.zeros(tuple(total.shape), np.int64)))
            parcel[f"block/{block}"] = bytes_array(evaluator.add(total, zeros).serialize())
        post.send(holder, parcel)


def _members(matrix: OneHotBins, groups: RowGroups) -> tuple[Array, list[list[int]]]:
    """Returns which bins of which groups have rows, and for each of those the indices of its ciphertexts."""
    rows, width = matrix.shape
    flat = groups.of_row.reshape(-1)
    indices = np.flatnonzero(flat >= 0)
    cells = (flat[indices, None] * width + matrix.offsets[:-1] + matrix.bins[indices % rows]).reshape(-1)
    counts = np.bincount(cells, minlength=groups.count * width)
    ordered = indices[np.argsort(cells, kind="stable") // matrix.bins.shape[1]].tolist()
    bounds = np.cumsum([0, *counts[counts > 0]]).tolist()
    return (counts > 0).reshape(groups.count, width), [
        ordered[first:stop] for first, stop in itertools.pairwise(bounds)
    ]


def _buckets(matrix: DenseMatrix) -> tuple[list[list[int]], Array, list[list[int]]]:
    """Returns groups of rows, the factor of each group's sum, and the groups that add up to each column's product.

    Adding ciphertexts is far cheaper than multiplying one. So each entry is cut into a low and a high part, and the
    rows that share a part are added first.
    """
    members: list[list[int]] = []
    factors, columns = [], []
    for column in matrix.values.T:
        first = len(members)
        for part in (column % _LOW_PART, column - column % _LOW_PART):
            values, counts = np.unique(part, return_counts=True)
            members += [rows.tolist() for rows in np.split(np.argsort(part), np.cumsum(counts)[:-1])]
            factors.append(values)
        columns.append(list(range(first, len(members))))
    return members, np.concatenate(factors), columns


def _ciphertexts(parcel: Weights, block: int) -> Any:
    return heu().numpy.CiphertextArray.load_from(array_in(parcel, f"block/{block}", np.uint8, None).tobytes())
