"""Cryptographic random numbers: the ChaCha20 stream of a 256-bit seed."""

import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from fedledger.protocol.layout import Array


class Csprng:
    def __init__(self, seed: bytes | None = None) -> None:
        """Without a seed it draws one that nobody learns."""
        self._cipher = Cipher(algorithms.ChaCha20(seed or secrets.token_bytes(32), bytes(16)), mode=None).encryptor()

    def words(self, count: int, width: int = 8) -> Array:
        """Unsigned integers of `width` bytes."""
        return np.frombuffer(self._cipher.update(bytes(width * count)), f"<u{width}")

    def uniform(self, count: int) -> Array:
        """Evenly spaced in (0, 1), with 52 bits each."""
        return ((self.words(count) >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
