"""A node's signed answer to a round, as it travels and as it is stored: an update, a hidden one, or an abstention."""

import hashlib
import secrets
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from eth_account.signers.local import LocalAccount

from fedledger.crypto import merkle
from fedledger.crypto.eip712 import SIGNATURE_SIZE, Domain
from fedledger.crypto.merkle import SALT_SIZE, Opening
from fedledger.errors import Malformed
from fedledger.protocol.abstention import Cause
from fedledger.protocol.document import from_hex
from fedledger.protocol.layout import Array, Layout
from fedledger.protocol.node_metadata import NodeMetadata
from fedledger.protocol.update import Update

MAGIC = b"fedledger-up/1\n"
HIDDEN_MAGIC = b"fedledger-hu/1\n"
ABSTENTION_MAGIC = b"fedledger-ab/1\n"
KEY_SIZE = 32
# A chunk of an update has an odd length, so a cause of this size can never be passed off as one.
CAUSE_SIZE = 32
HEADER_SIZE = len(MAGIC) + SIGNATURE_SIZE + KEY_SIZE

Content = Update | bytes | Cause | None


@dataclass(frozen=True)
class Slot:
    """Whose answer this is, to which round of which federation. Every leaf is bound to it."""

    domain: Domain
    round: int
    node: int

    @property
    def binding(self) -> bytes:
        """The hash that ties a leaf to this slot."""
        return hashlib.sha256(self.domain.packed + self.round.to_bytes(4) + self.node.to_bytes(4)).digest()


@dataclass(frozen=True)
class Submission:
    """A node's signed submission to a round.

    An abstention commits to one chunk, empty or with its `cause`, so on chain it looks like any update.

    `payload` is what follows the update, or stands in its place: the node's notes, a hidden update or a cause. In a
    large round the update is `left_in_store`: it stays in the store until it is needed.
    """

    slot: Slot
    update: Update | None
    payload: bytes
    salt_key: bytes
    root: bytes = b""
    signature: bytes = b""
    left_in_store: bool = False
    cause: Cause | None = None

    @classmethod
    def sign(
        cls, layout: Layout, slot: Slot, content: Content, key: LocalAccount, notes: NodeMetadata | None = None
    ) -> Self:
        """Signs an update, a hidden update, or an abstention with or without its cause."""
        salt_key = secrets.token_bytes(KEY_SIZE)
        if isinstance(content, Cause):
            unsigned = cls(slot, None, content.value.encode().ljust(CAUSE_SIZE), salt_key, cause=content)
        elif isinstance(content, bytes):
            unsigned = cls(slot, None, content, salt_key)
        else:
            unsigned = cls(slot, content, notes.encode() if notes else b"", salt_key)
        root = merkle.root(unsigned._leaves(layout))
        return replace(unsigned, root=root, signature=slot.domain.commitment(slot.round, root).sign(key))

    @classmethod
    def decode(cls, layout: Layout, slot: Slot, data: bytes, address: str, hiding: bool = False) -> Self:
        """Reads a submission, or raises `Malformed`.

        Checks every byte: the shape against the layout, the rest against the node's signature.
        """
        cause = _cause_in(data) if data.startswith(ABSTENTION_MAGIC) and not hiding else None
        if not cause and not data.startswith(HIDDEN_MAGIC if hiding and len(data) > HEADER_SIZE else MAGIC):
            raise Malformed(f"not {'a hidden' if hiding else 'an'} update in format 1")
        end = HEADER_SIZE if hiding or cause or len(data) == HEADER_SIZE else submission_size(layout)
        if len(data) < end:
            raise Malformed(f"{len(data)} bytes long, where this model's updates have {end}")
        update = None
        if end > HEADER_SIZE:
            values = np.frombuffer(data, "<i2", layout.size, HEADER_SIZE)
            update = Update(values, np.frombuffer(data, np.int8, layout.chunks, HEADER_SIZE + values.nbytes))
            update.check(layout)
        signature, salt_key = data[len(MAGIC) : HEADER_SIZE - KEY_SIZE], data[HEADER_SIZE - KEY_SIZE : HEADER_SIZE]
        unsigned = cls(slot, update, data[end:], salt_key, cause=cause)
        root, notes = merkle.root(unsigned._leaves(layout)), unsigned.notes
        vote = notes.vote if notes else None
        if slot.domain.commitment(slot.round, root).signer(signature) != address:
            raise Malformed(f"not what node {slot.node} signed for round {slot.round}")
        if vote and slot.domain.vote(slot.round, vote.poisoned).signer(from_hex(vote.signature)) != address:
            raise Malformed(f"not a vote that node {slot.node} signed for round {slot.round}")
        return replace(unsigned, root=root, signature=signature)

    @property
    def hidden(self) -> bytes | None:
        """The hidden update, if that is what the payload is."""
        return None if self.update or self.left_in_store or self.cause else self.payload or None

    @property
    def notes(self) -> NodeMetadata | None:
        """The node's metadata, if that is what the payload is."""
        return NodeMetadata.decode(self.payload) if self.payload and not (self.hidden or self.cause) else None

    def encode(self) -> bytes:
        """Returns it as it travels and is stored."""
        arrays = (self.update.values.data, self.update.exponents.data) if self.update else ()
        magic = HIDDEN_MAGIC if self.hidden else MAGIC
        return b"".join(
            (ABSTENTION_MAGIC if self.cause else magic, self.signature, self.salt_key, *arrays, self.payload)
        )

    def open(self, layout: Layout, index: int) -> Opening:
        """Returns one chunk with its Merkle proof, for a fraud proof."""
        assert self.update
        values = self.update.values[layout.starts[index] : layout.starts[index + 1]]
        payload = self.update.exponents[index].tobytes() + values.tobytes()
        return Opening(index, self._salts(layout)[index].tobytes(), payload, merkle.proof(self._leaves(layout), index))

    def _salts(self, layout: Layout) -> Array:
        """A salt for each chunk of the update, and one for the payload."""
        count = layout.chunks + 1 if self.update else 1
        return np.frombuffer(hashlib.shake_256(self.salt_key).digest(SALT_SIZE * count), np.uint8).reshape(count, -1)

    def _leaves(self, layout: Layout) -> Array:
        """A leaf holds the slot's binding and a salt, then a chunk's exponent and values or else the whole payload."""
        binding, salts, parts = self.slot.binding, self._salts(layout), []
        if self.update:
            bindings = np.broadcast_to(np.frombuffer(binding, np.uint8), (layout.chunks, len(binding)))
            tags = np.column_stack([bindings, salts[:-1], self.update.exponents.view(np.uint8)])
            parts.append(merkle.chunk_leaves(tags, self.update.values, layout.starts))
        if self.payload or not self.update:
            parts.append(merkle.as_rows([merkle.leaf(len(salts) - 1, binding, salts[-1].tobytes(), self.payload)]))
        return np.concatenate(parts)


def _cause_in(abstention: bytes) -> Cause:
    name = abstention[HEADER_SIZE:].rstrip(b" ").decode("ascii", "replace")
    if len(abstention) != HEADER_SIZE + CAUSE_SIZE or name not in list(Cause):
        raise Malformed("not an abstention with a known cause")
    return Cause(name)


def hidden_updates(submissions: dict[int, Submission]) -> dict[int, bytes]:
    """Returns the hidden updates among some submissions, by node."""
    return {node: submission.hidden for node, submission in submissions.items() if submission.hidden}


def metadata_of(submissions: dict[int, Submission]) -> dict[int, NodeMetadata]:
    """Returns the metadata among some submissions, by node."""
    metadata = {node: submission.notes for node, submission in submissions.items()}
    return {node: notes for node, notes in metadata.items() if notes}


def submission_size(layout: Layout) -> int:
    """Returns the bytes of a submission with a plain update and no metadata."""
    return HEADER_SIZE + 2 * layout.size + layout.chunks
