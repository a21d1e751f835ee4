"""The aggregator's secrets, each round's seeds, and the choice of nodes that a seed fixes."""

import hmac
import secrets
from collections.abc import Mapping
from typing import Self

from fedledger.protocol.document import Document, Hash, from_hex, sha256, to_hex


def derive(seed: bytes, *labels: object) -> bytes:
    """Derives an independent seed for the purpose that the labels name, by HMAC-SHA256."""
    return hmac.digest(seed, "/".join(map(str, labels)).encode(), "sha256")


class RoundSeeds(Document):
    """One round's secret seeds. An auditor is given those of the rounds that it may read, and of no other.

    `sketch` stays the same while the officials do, so that sketches from different rounds can be added.
    """

    sampling: Hash
    screens: Hash
    noise: Hash
    sketch: Hash

    def hashes(self, protocol: int) -> tuple[str, str, str]:
        """What the aggregator puts on chain before it sees the round's updates. Version 1 left out the sketch key."""
        screens = from_hex(self.screens) + (from_hex(self.sketch) if protocol > 1 else b"")
        return sha256(from_hex(self.sampling)), sha256(screens), sha256(from_hex(self.noise))


class RootSeeds(Document):
    """The secrets from which the seeds of many rounds are derived."""

    sampling: Hash
    screens: Hash
    noise: Hash


class Secrets(RootSeeds):
    """The aggregator's file of secrets, which is never served.

    `tenures` holds the roots for the rounds of each appointment of officials. Rounds of other appointments, as under
    `run`, use the file's own.
    """

    tenures: dict[int, RootSeeds] = {}

    @classmethod
    def generate(cls, repeatable: int | None = None) -> Self:
        """Draws new secrets. A repeatable run derives sampling and screens from its seed; noise is always random."""

        def secret(purpose: str) -> str:
            if repeatable is None or purpose == "noise":
                return to_hex(secrets.token_bytes(32))
            return to_hex(derive(str(repeatable).encode(), purpose))

        return cls(sampling=secret("sampling"), screens=secret("screens"), noise=secret("noise"))

    def with_tenure(self, appointment: int, private_key: bytes) -> Self:
        """Adds roots that depend on this aggregator's key, so no earlier holder of the folder can know them."""
        roots = {
            purpose: to_hex(derive(private_key, "tenure", appointment, getattr(self, purpose)))
            for purpose in RootSeeds.model_fields
        }
        return self.model_copy(update={"tenures": self.tenures | {appointment: RootSeeds(**roots)}})

    def of_round(self, round: int, appointment: int) -> RoundSeeds:
        """Derives a round's seeds from the roots of its appointment of officials."""
        roots = self.tenures.get(appointment, self)
        seeds = {
            purpose: to_hex(derive(from_hex(getattr(roots, purpose)), "round", round))
            for purpose in RootSeeds.model_fields
        }
        return RoundSeeds(**seeds, sketch=to_hex(derive(from_hex(roots.screens), "sketch")))


def select(seed: bytes, times_selected: Mapping[int, int], count: int) -> list[int]:
    """Selects a round's nodes: the least used first, and among those in the order that the seed fixes."""
    order = sorted(times_selected, key=lambda node: (times_selected[node], derive(seed, node)))
    return sorted(order[:count])
