"""A node's signed answer to a round, as it travels and as it is stored: an update, a hidden one, or an abstention."""

import hashlib
import secrets
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from eth_account.signers.local import LocalAccount

from fedledger import merkle
from fedledger.errors import Malformed
from fedledger.layout import Layout
from fedledger.merkle import SALT_SIZE, Opening
from fedledger.update import Update
from fedledger.wire.messages import SIGNATURE_SIZE, Domain

MAGIC = b"fedledger-up/1\n"
HIDDEN_MAGIC = b"fedledger-hu/1\n"
KEY_SIZE = 32
HEADER_SIZE = len(MAGIC) + SIGNATURE_SIZE + KEY_SIZE


@dataclass(frozen=True)
class Slot:
    """Whose answer this is, to which round of which federation. Every leaf is bound to it."""

    domain: Domain
    round: int
    node: int

    @property
    def binding(self) -> bytes:
        return hashlib.sha256(self.domain.packed + self.round.to_bytes(4) + self.node.to_bytes(4)).digest()


@dataclass(frozen=True)
class Answer:
    """An abstention commits to one empty chunk, so on chain it looks like any update."""

    slot: Slot
    update: Update | None
    salt_key: bytes
    root: bytes
    signature: bytes
    hidden: bytes | None = None

    @classmethod
    def sign(cls, layout: Layout, slot: Slot, content: Update | bytes | None, key: LocalAccount) -> Self:
        salt_key = secrets.token_bytes(KEY_SIZE)
        root = merkle.root(_leaves(slot, _chunks(layout, content, salt_key)))
        return cls._of(slot, content, salt_key, root, slot.domain.commitment(slot.round, root).sign(key))

    @classmethod
    def _of(cls, slot: Slot, content: Update | bytes | None, salt_key: bytes, root: bytes, signature: bytes) -> Self:
        if isinstance(content, bytes):
            return cls(slot, None, salt_key, root, signature, content)
        return cls(slot, content, salt_key, root, signature)

    @classmethod
    def decode(cls, layout: Layout, slot: Slot, data: bytes, address: str, hiding: bool = False) -> Self:
        """Checks every byte: the shape against the layout, the rest against the node's signature."""
        if not data.startswith(HIDDEN_MAGIC if hiding and len(data) > HEADER_SIZE else MAGIC):
            raise Malformed(f"not {'a hidden' if hiding else 'an'} update in format 1")
        if len(data) < HEADER_SIZE:
            raise Malformed(f"{len(data)} bytes long, where even an abstention has {HEADER_SIZE}")
        content = (data[HEADER_SIZE:] or None) if hiding else _update(layout, data)
        signature, salt_key = data[len(MAGIC) : HEADER_SIZE - KEY_SIZE], data[HEADER_SIZE - KEY_SIZE : HEADER_SIZE]
        root = merkle.root(_leaves(slot, _chunks(layout, content, salt_key)))
        if slot.domain.commitment(slot.round, root).signer(signature) != address:
            raise Malformed(f"not what node {slot.node} signed for round {slot.round}")
        return cls._of(slot, content, salt_key, root, signature)

    def encode(self) -> bytes:
        if self.hidden:
            return b"".join((HIDDEN_MAGIC, self.signature, self.salt_key, self.hidden))
        arrays = (self.update.values.tobytes(), self.update.exponents.tobytes()) if self.update else ()
        return b"".join((MAGIC, self.signature, self.salt_key, *arrays))

    def open(self, layout: Layout, index: int) -> Opening:
        chunks = _chunks(layout, self.update, self.salt_key)
        salt, exponent, values = chunks[index]
        return Opening(index, salt, exponent + values, merkle.proof(_leaves(self.slot, chunks), index))


def hidden_updates(answers: dict[int, Answer]) -> dict[int, bytes]:
    return {node: answer.hidden for node, answer in answers.items() if answer.hidden}


def answer_size(layout: Layout) -> int:
    return HEADER_SIZE + 2 * layout.size + layout.chunks


def _update(layout: Layout, data: bytes) -> Update | None:
    if len(data) == HEADER_SIZE:
        return None
    if len(data) != answer_size(layout):
        raise Malformed(f"{len(data)} bytes long, where this model's updates have {answer_size(layout)}")
    values = np.frombuffer(data, "<i2", layout.size, HEADER_SIZE)
    update = Update(values, np.frombuffer(data, np.int8, offset=HEADER_SIZE + values.nbytes))
    update.check(layout)
    return update


def _chunks(layout: Layout, update: Update | bytes | None, salt_key: bytes) -> list[tuple[bytes, bytes, memoryview]]:
    """Each chunk's salt, exponent and values. A hidden update is never opened, so it is one chunk."""
    salts = hashlib.shake_256(salt_key).digest(SALT_SIZE * layout.chunks)
    if not isinstance(update, Update):
        return [(salts[:SALT_SIZE], b"", memoryview(update or b""))]
    values, exponents = update.values.data.cast("B"), update.exponents.tobytes()
    return [
        (salts[SALT_SIZE * index : SALT_SIZE * (index + 1)], exponents[index : index + 1], values[start:stop])
        for index, (start, stop) in enumerate(pairwise((2 * layout.starts).tolist()))
    ]


def _leaves(slot: Slot, chunks: list[tuple[bytes, bytes, memoryview]]) -> list[bytes]:
    binding = slot.binding
    return [merkle.leaf(index, binding, *chunk) for index, chunk in enumerate(chunks)]
