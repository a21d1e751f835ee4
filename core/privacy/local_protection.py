"""Builds what a node does to protect its own data: local differential privacy by DP-SGD, and leakage defences."""

from dataclasses import dataclass

from fedledger.config.schema import Terms
from fedledger.privacy.accounting import LocalDpBudget
from fedledger.privacy.leakage_defences import protections_of
from fedledger.privacy.leakage_defences.protection import Protection

DEFAULT_CLIP = 1.0


@dataclass(frozen=True)
class LocalProtection:
    """With a `budget` a node trains by DP-SGD, and clips each record's gradient to `clip_norm`."""

    budget: LocalDpBudget | None
    clip_norm: float
    defences: list[Protection]


def local_protection_for(terms: Terms) -> LocalProtection:
    """Returns the protection that the terms ask of every node."""
    clip_norm = terms.privacy.clip_norm if terms.privacy else None
    return LocalProtection(LocalDpBudget.for_terms(terms), clip_norm or DEFAULT_CLIP, protections_of(terms))
