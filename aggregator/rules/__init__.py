"""Rules turn updates and weights into a recipe for the exact kernels."""

from fedledger.aggregator.rules.krum import Krum, MultiKrum
from fedledger.aggregator.rules.mean import ClippedMean, Mean
from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.rules.sign_vote import SignVote
from fedledger.aggregator.rules.trimmed import Median, TrimmedMean
from fedledger.aggregator.rules.weak_dp import WeakDp

RULES: dict[str, type[Rule]] = {
    "mean": Mean,
    "clipped-mean": ClippedMean,
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "sign-vote": SignVote,
    "krum": Krum,
    "multi-krum": MultiKrum,
    "weak-dp": WeakDp,
}
DEFAULT_RULE = "clipped-mean"
