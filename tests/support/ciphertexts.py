"""A BFV ciphertext that no encryption gives, written in the formats of SEAL and TenSEAL."""

import math
import struct

import numpy as np

from fedledger.secure_aggregation import homomorphic

DEGREE = 4096


def key_revealing(public, size):
    """The pair (0, q / t) as a vector of `size` values. It decrypts to the secret key, and has little noise."""
    tenseal = homomorphic.library()
    fresh = tenseal.bfv_vector(tenseal.context_from(public), [0])
    primes = [
        it.value() for it in tenseal.sealapi.CoeffModulus.BFVDefault(DEGREE, tenseal.sealapi.SEC_LEVEL_TYPE.TC128)
    ]
    primes = primes[:-1]
    pair = np.zeros((2, len(primes), DEGREE), "<u8")
    pair[1, :, 0] = [math.prod(primes) // homomorphic._PLAIN_MODULUS % prime for prime in primes]
    serialised = fresh.serialize()
    magic_and_version = serialised[serialised.index(b"\x5e\xa1") :][:5]

    def uncompressed(body):
        return magic_and_version + struct.pack("<BHQ", 0, 0, 16 + len(body)) + body

    shape = struct.pack("<4Q?3QdQ", *fresh.ciphertext()[0].parms_id(), False, 2, DEGREE, len(primes), 1.0, 1)
    ciphertext = uncompressed(shape + uncompressed(struct.pack("<Q", pair.size) + pair.tobytes()))
    return _field(1, _varint(size)) + _field(2, ciphertext)


def _field(number, body):
    return bytes([number << 3 | 2]) + _varint(len(body)) + body


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
