"""Cryptographic random numbers: the ChaCha20 stream of a 256-bit seed."""

import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from fedledger.protocol.layout import Array


class Csprng:
    """A cryptographically secure random generator. Without a seed it draws one that nobody learns."""

    def __init__(self, seed: bytes | None = None) -> None:
        self._cipher = Cipher(algorithms.ChaCha20(seed or secrets.token_bytes(32), bytes(16)), mode=None).encryptor()

    def words(self, count: int, width: int = 8) -> Array:
        """Draws unsigned integers of `width` bytes."""
        return np.frombuffer(self._cipher.update(bytes(width * count)), f"<u{width}")

    def uniform(self, count: int) -> Array:
        """Draws uniform numbers in (0, 1), with 52 bits each."""
        return ((self.words(count) >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
