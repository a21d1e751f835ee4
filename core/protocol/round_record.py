"""What the aggregator writes down about a round. The chain holds the record's hash."""

from collections.abc import Iterable
from enum import IntEnum, StrEnum
from statistics import median
from typing import Annotated, Any, Literal

from pydantic import Field

from fedledger.protocol.document import Document, Hash
from fedledger.protocol.node_metadata import Metrics, Moments

# Scores and weights are fixed-point numbers with this unit.
ONE = 1000
MAX_SCORE = 2**31 - 1
# A thousand updates of this weight keep a weighted sum under 2 ** 53.
MAX_WEIGHT = 2**13
SKETCH_BITS = 1024
MAX_PAIRS = 16
# A round puts at most this many pieces of evidence on chain, so that they fit in one transaction.
MAX_EVIDENCE = 64
# How many of a node's turns a screen may look back at. Pruning keeps those.
REMEMBERED_TURNS = 16

Sketch = Annotated[str, Field(pattern=rf"^0x[0-9a-f]{{{SKETCH_BITS // 4}}}$")]


def fixed(value: float) -> int:
    """Returns a float as a fixed-point score, clamped to what the contract holds."""
    return round(max(-MAX_SCORE, min(MAX_SCORE, float(value) * ONE)))


def within_tolerance(own: Any, recorded: Any) -> Any:
    """Whether a figure that an auditor has evaluated again agrees with the recorded one. It takes arrays too."""
    return abs(own - recorded) <= 0.01 + 0.05 * abs(own)


class Offence(StrEnum):
    """What a node is penalised for, in the contract's order."""

    FREE_RIDING = "free-riding"
    SYBIL = "sybil"
    BACKDOOR = "backdoor"
    PROTOCOL = "protocol"
    SITE_AUDIT = "site-audit"


class EvidenceKind(StrEnum):
    """What a piece of evidence measures, in the contract's order."""

    EFFORT = "effort"
    COPY = "copy"
    SHARED_DATA = "shared-data"
    TRIGGER = "trigger"

    @property
    def offence(self) -> Offence:
        """The offence that such evidence counts towards."""
        return {EvidenceKind.EFFORT: Offence.FREE_RIDING, EvidenceKind.TRIGGER: Offence.BACKDOOR}.get(
            self, Offence.SYBIL
        )


class Kernel(IntEnum):
    """The arithmetic by which a round's updates are combined, as the chain is told it."""

    SKIPPED = 0
    WEIGHTED_SUM = 1
    TRIMMED_SUM = 2
    SIGN_VOTE = 3
    NOISY_SUM = 4
    CUSTOM = 5
    HIDDEN_SUM = 6
    SMOOTHED = 7

    @property
    def sealed(self) -> bool:
        """Whether no chunk of such a round is ever opened."""
        return self in (Kernel.NOISY_SUM, Kernel.HIDDEN_SUM, Kernel.SMOOTHED)

    @property
    def seals_evidence(self) -> bool:
        """Whether the chain holds only a root of such a round's evidence."""
        return self is Kernel.NOISY_SUM


class UpdateStatus(IntEnum):
    """The part that a commitment played in its round."""

    MISSING = 0
    ABSTAINED = 1
    UNUSED = 2
    EXCLUDED = 3
    INCLUDED = 4


class AggregationPlan(Document):
    """How a rule combines a round's updates: a weight and a clip factor for each, in order of node index.

    `parameter` is the count trimmed on each side, the sign vote's step as a negative power of two, or a custom
    kernel's own.
    """

    kernel: Kernel
    weights: list[Annotated[int, Field(ge=0, le=MAX_WEIGHT)]]
    clips: list[int]
    parameter: int = 0

    @property
    def counted(self) -> list[int]:
        """The rows that have weight."""
        return [row for row, weight in enumerate(self.weights) if weight]

    def parts(self) -> list[UpdateStatus]:
        """Returns each update's status.

        An update is left out when it gets no weight, or under a tenth of the median weight.
        """
        if self.kernel is Kernel.SKIPPED:
            return [UpdateStatus.UNUSED] * len(self.weights)
        typical = median(self.weights or [0])
        return [
            UpdateStatus.INCLUDED if weight and 10 * weight >= typical else UpdateStatus.EXCLUDED
            for weight in self.weights
        ]


class Entry(Document):
    """What the chain holds of one node in one round: its commitment, status, weight and clip factor."""

    node: int
    part: UpdateStatus
    weight: int = 0
    clip: int = 0
    root: Hash


class Pair(Document):
    """Two nodes that may be one. The contract scores their likeness from the sketches."""

    test: EvidenceKind
    nodes: tuple[int, int]
    sketches: tuple[Sketch, Sketch]
    difference: int

    @property
    def likeness(self) -> int:
        """The share of sketch bits that agree: half for unrelated nodes, all for copies."""
        first, second = (int(sketch, 16) for sketch in self.sketches)
        return ONE - (first ^ second).bit_count() * ONE // SKETCH_BITS


class ScreenScores(Document):
    """One screen's work on one round. `figures` are of no one node, and `abstained` says why it drew no conclusion."""

    scores: dict[int, int] = {}
    figures: dict[str, int] = {}
    pairs: list[Pair] = []
    abstained: str | None = None


class Evidence(Document):
    """One measurement against one node, or against a pair, as the contract takes it."""

    test: EvidenceKind
    node: int
    other: int = 0
    score: int
    sketches: str = "0x"

    @property
    def certain(self) -> bool:
        """Whether no noise could explain it: an empty update, or an exact copy."""
        first, second = self.sketches[2:][: SKETCH_BITS // 4], self.sketches[2:][SKETCH_BITS // 4 :]
        return (self.test is EvidenceKind.EFFORT and self.score == 0) or (
            self.test is EvidenceKind.COPY and first == second
        )

    @property
    def accused(self) -> Iterable[int]:
        """The node or nodes that it counts against."""
        return (self.node, self.other) if self.test.offence is Offence.SYBIL else (self.node,)


class Abstentions(Document):
    """In how many of its standing turns a node has abstained, up to some round."""

    node: int
    abstained: int
    turns: int


class PrivateRoundRecord(Document):
    """Everything that depends on single updates, for the aggregator and auditors alone.

    The salt keeps the file's hash from confirming a guess at its contents. `abstentions` are kept only under central
    privacy, where the chain does not show them.
    """

    salt: Hash
    measurements: dict[str, ScreenScores]
    recipe: AggregationPlan
    findings_file: Hash | None
    abstentions: list[Abstentions] = []


class RoundMetadata(Document):
    """What the nodes said of themselves, and of the model that they were given: `votes` are true for poisoned."""

    holdout: dict[int, Metrics] = {}
    votes: dict[int, bool] = {}
    rejected: bool = False
    features: Moments | None = None

    def restores(self, parent: int) -> bool:
        """Whether a round that built on `parent` went back to an earlier model. The starting model has none."""
        return self.rejected and parent > 0


class RoundRecord(Document):
    """What any member may read. The `*_file` fields are SHA-256 hashes of the round's other files.

    A round that builds on the starting model also gives that model's test metrics, as `starting_metrics`.
    """

    format: Literal[1] = 1
    round: int
    model_file: Hash
    aggregate_file: Hash
    workings_file: Hash
    metrics: dict[str, float | None]
    starting_metrics: dict[str, float | None] = {}
    # Only with a [stopping] table.
    validation_metrics: dict[str, float | None] = {}
    reports: RoundMetadata = RoundMetadata()
    # The transaction that put the votes on chain.
    poll: Hash | None = None
