"""Exact sums of encrypted integers, by TenSEAL's BFV scheme at 128 bits of security.

BFV is not safe against chosen ciphertexts: one can be crafted that decrypts to the secret key. So each ciphertext
comes with a MAC of its plaintext, under a key that is encrypted with it, and counts only if the MAC holds. A sum is
then made of values that their senders knew, and tells them nothing about the secret key.
"""

import hashlib
import hmac
import logging
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from fedledger.errors import BadInput, Malformed
from fedledger.protocol.layout import Array
from fedledger.protocol.model_file import pack, unpack

log = logging.getLogger(__name__)

_SLOTS = 4096
# The least prime above 2 ** 32 that fills all slots, so that any 32-bit sum fits.
_PLAIN_MODULUS = 4294991873
_CIPHERTEXT_BYTES = 2 * 2 * 8 * _SLOTS + 1024
_HASH_SIZE = 32
_MAC_KEY_WORDS = 8
# What TenSEAL raises for bytes that are no ciphertext, and for a sum that cancels to nothing.
_UNSOUND = (Malformed, KeyError, ValueError, RuntimeError)


def library() -> Any:
    """Imports TenSEAL, which is an optional dependency."""
    try:
        import tenseal
        import tenseal.sealapi
    except ImportError:
        raise BadInput(
            "aggregation.hiding: this needs TenSEAL; run pip install '.[homomorphic]' in the checkout"
        ) from None
    return tenseal


def new_key() -> bytes:
    """Makes a key pair, packed under the names `secret` and `public`."""
    context = library().context(library().SCHEME_TYPE.BFV, _SLOTS, _PLAIN_MODULUS, n_threads=1)
    parts = {
        name: context.serialize(save_secret_key=name == "secret", save_galois_keys=False, save_relin_keys=False)
        for name in ("secret", "public")
    }
    return pack(parts)


def name_of(public: bytes) -> bytes:
    """The hash that stands for a public key."""
    return hashlib.sha256(public).digest()


def label_of(holder: str, key_name: bytes) -> bytes:
    """What an encrypted update starts with. With it, its node names the key and whose key it took it for."""
    return hashlib.sha256(holder.lower().encode() + key_name).digest()


def largest(size: int) -> int:
    """The most bytes that an encrypted update of `size` values can take."""
    return 1024 + -(-(size + _MAC_KEY_WORDS) // _SLOTS) * _CIPHERTEXT_BYTES


def encrypt(public: bytes, holder: str, binding: bytes, values: Array) -> bytes:
    """Encrypts an update. `binding` names its round and node, so that no other node can pass it off as its own."""
    mac_key = np.frombuffer(secrets.token_bytes(4 * _MAC_KEY_WORDS), "<i4")
    plain, context = np.concatenate([values, mac_key]), _context(public)
    try:
        pieces = [
            library().bfv_vector(context, plain[start : start + _SLOTS].tolist()).serialize()
            for start in range(0, len(plain), _SLOTS)
        ]
    except (ValueError, RuntimeError) as error:
        raise Malformed(f"the first auditor's key cannot encrypt ({error})") from None
    body = pack({str(index): piece for index, piece in enumerate(pieces)})
    return label_of(holder, name_of(public)) + _mac(binding, plain) + body


def open_sum(
    secret: bytes, label: bytes, hidden: dict[int, bytes], bindings: dict[int, bytes], size: int
) -> tuple[list[int], Array]:
    """Returns the nodes whose encrypted updates are sound, and the decrypted sum of those."""
    context = _context(secret)
    decryptor = library().sealapi.Decryptor(context.seal_context().data, context.secret_key().data)
    # With this much room each, no sum's noise can overflow. Where it overflowed would depend on the key.
    spare_bits = len(hidden).bit_length() + 1

    def checked(node: int) -> list[Any]:
        payload = hidden[node]
        if not payload.startswith(label):
            raise Malformed("it is under another key")
        mac, body = payload[_HASH_SIZE : 2 * _HASH_SIZE], payload[2 * _HASH_SIZE :]
        pieces = _read(context, body, size + _MAC_KEY_WORDS)
        if any(decryptor.invariant_noise_budget(piece.ciphertext()[0]) < spare_bits for piece in pieces):
            raise Malformed("it holds more noise than encryption adds")
        if not hmac.compare_digest(mac, _mac(bindings[node], _decrypt(pieces))):
            raise Malformed("it does not decrypt to what its node says")
        return pieces

    nodes, total = _add(sorted(hidden), checked)
    return nodes, _decrypt(total)[:size].astype("<i4")


def open_sum_of_protocol_1(secret: bytes, name: bytes, hidden: dict[int, bytes], size: int) -> tuple[list[int], Array]:
    """As `open_sum`, for stored rounds whose ciphertexts start with the key's name and have no MAC."""
    context = _context(secret)
    under_key = sorted(node for node, payload in hidden.items() if payload.startswith(name))
    nodes, total = _add(under_key, lambda node: _read(context, hidden[node][len(name) :], size))
    return nodes, _decrypt(total).astype("<i4")


def _add(candidates: list[int], read: Callable[[int], list[Any]]) -> tuple[list[int], list[Any]]:
    nodes: list[int] = []
    total: list[Any] = []
    for node in candidates:
        try:
            pieces = read(node)
            total = [first + second for first, second in zip(total, pieces, strict=True)] if total else pieces
        except _UNSOUND as error:
            log.warning("the encrypted update of node %d is left out of the sum: %s", node, error)
        else:
            nodes.append(node)
    return nodes, total


def _decrypt(pieces: list[Any]) -> Array:
    return np.concatenate([np.array(piece.decrypt(), np.int64) for piece in pieces] or [np.zeros(0, np.int64)])


def _mac(binding: bytes, plain: Array) -> bytes:
    words = plain.astype("<i8")
    return hmac.digest(words[-_MAC_KEY_WORDS:].tobytes(), binding + words[:-_MAC_KEY_WORDS].tobytes(), "sha256")


def _read(context: Any, body: bytes, size: int) -> list[Any]:
    parts, lengths = unpack(body), [min(_SLOTS, size - at) for at in range(0, size, _SLOTS)]
    pieces = [library().bfv_vector_from(context, parts[str(index)]) for index in range(len(lengths))]
    fresh = (2, context.seal_context().data.first_parms_id(), False)
    shapes = [[(part.size(), part.parms_id(), part.is_ntt_form()) for part in piece.ciphertext()] for piece in pieces]
    if [piece.size() for piece in pieces] != lengths or any(shape != [fresh] for shape in shapes):
        raise Malformed("it has not the model's shape")
    return pieces


def _context(key: bytes) -> Any:
    try:
        return library().context_from(key, n_threads=1)
    except (ValueError, RuntimeError) as error:
        raise Malformed(f"not a TenSEAL key ({error})") from None
