"""Counts the records that two sites share, by private set intersection. Neither site's records can be read from it.

The auditor carries a file from the first site to the second and back. Each site's key follows from its salt, and stays
at the site. The second site shuffles what it sends back, so the count is all that anybody learns.
"""

import hashlib
import secrets
from typing import Any

from fedledger.crypto.psi import POINT_SIZE, PsiKey, matches
from fedledger.crypto.seeds import derive
from fedledger.errors import BadInput
from fedledger.protocol.document import Document, Hash, Hex, from_hex, to_hex
from fedledger.site_audit.records import NotCommittable, encoded, fixed_randomness
from fedledger.training.batching import is_stream
from fedledger.training.randomness import seed_everything


class BlindedRecords(Document):
    """The first site's blinded records and, in the answer, those blinded twice and the second site's."""

    comparison: Hash
    first: int
    first_points: Hex
    second: int | None = None
    second_points: Hex = "0x"


class SharedRecords(Document):
    """How many distinct inputs two sites hold, and how many of those both do."""

    first: int
    second: int
    first_records: int
    second_records: int
    shared: int


def offer(node: int, dataset: Any, salt: bytes) -> BlindedRecords:
    """The first step, at the first site."""
    comparison = to_hex(secrets.token_bytes(32))
    points, _ = _key(salt, comparison).blind(_inputs(dataset))
    return BlindedRecords(comparison=comparison, first=node, first_points=to_hex(points))


def answer(offered: BlindedRecords, node: int, dataset: Any) -> BlindedRecords:
    """The second step, at the second site, whose key serves this once and is then forgotten."""
    key = PsiKey(secrets.token_bytes(32))
    twice = key.reblind(from_hex(offered.first_points))
    shuffled = b"".join(sorted(twice[start : start + POINT_SIZE] for start in range(0, len(twice), POINT_SIZE)))
    own, _ = key.blind(_inputs(dataset))
    return offered.model_copy(update={"first_points": to_hex(shuffled), "second": node, "second_points": to_hex(own)})


def count(answered: BlindedRecords, salt: bytes) -> SharedRecords:
    """The last step, at the first site again."""
    assert answered.second is not None
    first = from_hex(answered.first_points)
    second = _key(salt, answered.comparison).reblind(from_hex(answered.second_points))
    return SharedRecords(
        first=answered.first,
        second=answered.second,
        first_records=len(first) // POINT_SIZE,
        second_records=len(second) // POINT_SIZE,
        shared=len(matches(first, second)),
    )


def _key(salt: bytes, comparison: str) -> PsiKey:
    return PsiKey(derive(salt, "shared records", comparison))


def _inputs(dataset: Any) -> set[bytes]:
    """A hash of each record's input, so that changing a label hides nothing. Each gets the same random augmentation."""
    digests = set()
    with fixed_randomness():
        records = iter(dataset) if is_stream(dataset) else map(dataset.__getitem__, range(len(dataset)))
        for record in records:
            own_input = record[0] if isinstance(record, list | tuple) and len(record) == 2 else record
            try:
                digests.add(hashlib.sha256(b"".join(encoded(own_input))).digest())
            except NotCommittable as trouble:
                raise BadInput(f"the records cannot be compared: {trouble}") from None
            if not is_stream(dataset):
                seed_everything(0)
    return digests
