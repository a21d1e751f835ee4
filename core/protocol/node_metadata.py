"""What a node says about its data, beside an update. It is signed and committed to, but nobody can check it."""

import math
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from fedledger.protocol.document import Document, Hash, Hex

MAX_FEATURES = 10_000
MAX_METRICS = 32
MAX_BYTES = 2**20

Metrics = Annotated[dict[Annotated[str, Field(max_length=100)], float | None], Field(max_length=MAX_METRICS)]


class Moments(Document):
    """For each feature, how many values there were, their mean and their variance."""

    model_config = ConfigDict(allow_inf_nan=False)

    counts: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(max_length=MAX_FEATURES)
    means: list[Annotated[float, Field(ge=-1e18, le=1e18)]]
    variances: list[Annotated[float, Field(ge=0, le=1e37)]]

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        if not len(self.counts) == len(self.means) == len(self.variances):
            raise ValueError("its lists differ in length")
        return self

    @classmethod
    def pooled(cls, parts: Iterable["Moments"]) -> Self:
        """Returns the moments of all the values together. Each sum is rounded once, so all machines agree."""
        counts, means, variances = [], [], []
        for feature in zip(*(zip(part.counts, part.means, part.variances, strict=True) for part in parts), strict=True):
            total = sum(count for count, _, _ in feature)
            mean = math.fsum(count * own for count, own, _ in feature) / (total or 1)
            spread = math.fsum(count * (variance + (own - mean) * (own - mean)) for count, own, variance in feature)
            counts.append(min(total, 2**63 - 1))
            means.append(min(max(mean, -1e18), 1e18))
            variances.append(min(spread / total, 1e37) if total else 1.0)
        return cls(counts=counts, means=means, variances=variances)


class Vote(Document):
    """A node's vote on the model that it was given. It has its own signature, so that it can go on chain alone."""

    poisoned: bool
    signature: Hex


class TrainingClaim(Document):
    """What a turn was computed from, for a site audit to check. All that depends on records is salted.

    `arithmetic` is a fingerprint of the machine's rounding. The states are what the site keeps between turns.
    """

    data_root: Hash | None = None
    device: str = Field(max_length=20)
    arithmetic: Hash
    checkpoints: Hash | None = None
    state_before: Hash | None = None
    state_after: Hash | None = None


class NodeMetadata(Document):
    """What a node says beside its update. `holdout` measures the model that the node was given, before it trained."""

    model_config = ConfigDict(allow_inf_nan=False)

    examples: int | None = Field(default=None, ge=0, lt=2**63)
    holdout: Metrics | None = None
    features: Moments | None = None
    vote: Vote | None = None
    training: TrainingClaim | None = None
