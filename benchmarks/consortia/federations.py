"""Sixteen small federations of five honest sites. The defence is tuned on one half and reported on the other."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import networks
import objectives
import populations
from objectives import MULTI_LABEL, RANKING, REGRESSION, SEGMENTATION, Objective
from torch import Generator, nn

SITES = 5


@dataclass(frozen=True)
class Federation:
    """`validated` says which sites the validation set is drawn from. With `adam` the optimiser is Adam, not SGD."""

    population: Callable[[int, int, Generator], populations.Examples]
    network: Callable[[], nn.Module]
    objective: Objective
    validated: Literal["all", "all but site 4", "none"]
    sizes: tuple[int, ...]
    rate: float
    adam: bool = False
    batch_size: int = 32
    rounds: int = 15


_EVEN = (256,) * SITES
_UNEVEN = (100, 200, 1000, 150, 300)
_FEW = (48,) * SITES
_DIGITS = objectives.classes(10)
_WORDS = objectives.next_word(populations.WORDS)
_one_output = partial(networks.perceptron, 1)
_two_classes = partial(networks.perceptron, 2)
_six_findings = partial(networks.perceptron, 6)
_ten_digits = partial(networks.perceptron, 10, 64)

TUNING = {
    "dark-lesions": Federation(
        populations.dark_lesions, networks.segmenter, SEGMENTATION, "all", _FEW, 0.02, adam=True, batch_size=8
    ),
    "other-population": Federation(populations.other_population, _one_output, REGRESSION, "all", _EVEN, 0.03),
    "rare-fraud": Federation(populations.rare_fraud, _two_classes, RANKING, "all", (600,) * SITES, 0.1),
    "other-findings": Federation(
        populations.other_findings, _six_findings, MULTI_LABEL, "all but site 4", _EVEN, 0.005, adam=True
    ),
    "other-dialect": Federation(
        populations.other_dialect, networks.topic_classifier, objectives.classes(4), "all but site 4", _EVEN, 0.01, True
    ),
    "lora-digits": Federation(populations.dim_scans, networks.adapted_classifier, _DIGITS, "none", _UNEVEN, 0.01, True),
    "two-classes": Federation(populations.two_classes, _ten_digits, _DIGITS, "all", _EVEN, 0.1, rounds=20),
    "negative-scans": Federation(
        populations.negative_scans, networks.batch_norm_classifier, _DIGITS, "all but site 4", _EVEN, 0.1
    ),
}
REPORTED = {
    "faint-lesions": Federation(
        populations.faint_lesions, networks.segmenter, SEGMENTATION, "all but site 4", _FEW, 0.02, True, batch_size=8
    ),
    "noisy-outcomes": Federation(populations.noisy_outcomes, _one_output, REGRESSION, "all but site 4", _UNEVEN, 0.03),
    "referral-centre": Federation(populations.referral_centre, _two_classes, RANKING, "all", _UNEVEN, 0.1),
    "missing-columns": Federation(populations.missing_columns, _six_findings, MULTI_LABEL, "none", _EVEN, 0.005, True),
    "own-styles": Federation(populations.own_styles, networks.word_predictor, _WORDS, "all", _EVEN, 0.01, adam=True),
    "lora-words": Federation(
        populations.own_styles, networks.adapted_word_predictor, _WORDS, "all but site 4", _UNEVEN, 0.01, adam=True
    ),
    "uneven-classes": Federation(
        populations.uneven_classes, networks.batch_norm_classifier, _DIGITS, "all", _EVEN, 0.05
    ),
    "turned-scans": Federation(populations.turned_scans, _ten_digits, _DIGITS, "none", _UNEVEN, 0.1, rounds=20),
}
