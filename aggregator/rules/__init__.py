"""Aggregation rules: FedAvg's mean and the Byzantine-robust rules, as plans for the exact kernels."""

from fedledger.aggregator.rules.attention import Attention
from fedledger.aggregator.rules.bulyan import Bulyan
from fedledger.aggregator.rules.centered_clipping import CenteredClipping
from fedledger.aggregator.rules.dnc import Dnc
from fedledger.aggregator.rules.fltrust import FlTrust
from fedledger.aggregator.rules.geometric_median import GeometricMedian
from fedledger.aggregator.rules.krum import Krum, MultiKrum
from fedledger.aggregator.rules.mean import ClippedMean, Mean
from fedledger.aggregator.rules.mixing import Mixing
from fedledger.aggregator.rules.residual import Residual
from fedledger.aggregator.rules.robust_rate import RobustRate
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
    "bulyan": Bulyan,
    "geometric-median": GeometricMedian,
    "centered-clipping": CenteredClipping,
    "nnm": Mixing,
    "dnc": Dnc,
    "fltrust": FlTrust,
    "robust-rate": RobustRate,
    "residual": Residual,
    "attention": Attention,
}
DEFAULT_RULE = "clipped-mean"
