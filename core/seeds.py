"""The aggregator's secrets, each round's seeds, and the choice of nodes that they fix."""

import hmac
import secrets
from collections.abc import Mapping
from typing import Self

from fedledger.document import Document, Hash, from_hex, sha256, to_hex


def derive(seed: bytes, *labels: object) -> bytes:
    return hmac.digest(seed, "/".join(map(str, labels)).encode(), "sha256")


class Secrets(Document):
    """Known to the aggregator and the auditors alone."""

    sampling: Hash
    screens: Hash
    noise: Hash

    @classmethod
    def generate(cls, repeatable: int | None = None) -> Self:
        """A repeatable run derives sampling and screens from its seed; noise is always random."""

        def secret(purpose: str) -> str:
            if repeatable is None or purpose == "noise":
                return to_hex(secrets.token_bytes(32))
            return to_hex(derive(str(repeatable).encode(), purpose))

        return cls(**{purpose: secret(purpose) for purpose in cls.model_fields})

    def hashes(self, round: int) -> tuple[str, str, str]:
        """What the aggregator puts on chain before it sees the round's updates."""
        sampling, screens, noise = (sha256(self.seed(purpose, round)) for purpose in type(self).model_fields)
        return sampling, screens, noise

    def seed(self, purpose: str, round: int) -> bytes:
        return derive(from_hex(getattr(self, purpose)), "round", round)

    @property
    def sketch_key(self) -> bytes:
        """One key for the whole run, so that sketches from different rounds can be added."""
        return derive(from_hex(self.screens), "sketch")


def select(seed: bytes, times_selected: Mapping[int, int], count: int) -> list[int]:
    """Takes nodes in shuffled passes: the least used first, and among those in a secret random order."""
    order = sorted(times_selected, key=lambda node: (times_selected[node], derive(seed, node)))
    return sorted(order[:count])
