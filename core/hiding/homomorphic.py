"""Exact sums of encrypted integers, by TenSEAL's BFV scheme at 128 bits of security."""

import hashlib
from contextlib import suppress
from typing import Any

import numpy as np

from fedledger.errors import BadInput, Malformed
from fedledger.layout import Array
from fedledger.model import pack, unpack

_SLOTS = 4096
# The least prime above 2 ** 32 that fills all slots, so that any 32-bit sum fits.
_PLAIN_MODULUS = 4294991873
_CIPHERTEXT_BYTES = 2 * 2 * 8 * _SLOTS + 1024


def library() -> Any:
    try:
        import tenseal
    except ImportError:
        raise BadInput("aggregation.hiding: this needs TenSEAL; run pip install 'fedledger[homomorphic]'") from None
    return tenseal


def new_key() -> bytes:
    """The secret key, with the public one beside it."""
    context = library().context(library().SCHEME_TYPE.BFV, _SLOTS, _PLAIN_MODULUS, n_threads=1)
    parts = {
        name: context.serialize(save_secret_key=name == "secret", save_galois_keys=False, save_relin_keys=False)
        for name in ("secret", "public")
    }
    return pack(parts)


def largest(size: int) -> int:
    return 1024 + -(-size // _SLOTS) * _CIPHERTEXT_BYTES


def encrypt(public: bytes, values: Array) -> bytes:
    """It starts with the key's hash."""
    context = _context(public)
    pieces = (library().bfv_vector(context, values[at : at + _SLOTS].tolist()) for at in range(0, len(values), _SLOTS))
    return name_of(public) + pack({str(index): piece.serialize() for index, piece in enumerate(pieces)})


def add(public: bytes, hidden: dict[int, bytes], size: int) -> tuple[list[int], list[bytes]]:
    """The nodes whose ciphertexts are sound, and their encrypted sum. It needs no secret."""
    context, nodes, total = _context(public), [], list[Any]()
    for node, payload in sorted(hidden.items()):
        with suppress(Malformed, KeyError, ValueError, RuntimeError):
            pieces = _read(context, payload, name_of(public), size)
            total = [a + b for a, b in zip(total, pieces, strict=True)] if total else pieces
            nodes.append(node)
    return nodes, [piece.serialize() for piece in total]


def decrypt(secret: bytes, total: list[bytes]) -> Array:
    context = _context(secret)
    return np.concatenate([library().bfv_vector_from(context, piece).decrypt() for piece in total]).astype("<i4")


def name_of(public: bytes) -> bytes:
    return hashlib.sha256(public).digest()


def _read(context: Any, payload: bytes, name: bytes, size: int) -> list[Any]:
    if not payload.startswith(name):
        raise Malformed("it is under another key")
    parts, lengths = unpack(payload[len(name) :]), [min(_SLOTS, size - at) for at in range(0, size, _SLOTS)]
    pieces = [library().bfv_vector_from(context, parts[str(index)]) for index in range(len(lengths))]
    fresh = library().bfv_vector(context, [0] * _SLOTS).ciphertext()[0]
    shapes = [[(it.size(), it.parms_id(), it.is_ntt_form()) for it in piece.ciphertext()] for piece in pieces]
    if [it.size() for it in pieces] != lengths or any(it != [(2, fresh.parms_id(), False)] for it in shapes):
        raise Malformed("it has not the model's shape")
    return pieces


def _context(key: bytes) -> Any:
    try:
        return library().context_from(key, n_threads=1)
    except (ValueError, RuntimeError) as error:
        raise Malformed(f"not a TenSEAL key ({error})") from None
