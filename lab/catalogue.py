"""Every built-in method, described from its own class."""

from collections.abc import Mapping

from fedledger.aggregator.optimizers import OPTIMIZERS
from fedledger.aggregator.rules import RULES
from fedledger.aggregator.screens import SCREENS
from fedledger.auditor.inspecting import INSPECTORS
from fedledger.auditor.tracing import TRACERS
from fedledger.lab.attacks import ATTACKS
from fedledger.lab.certifying.parts import CERTIFIERS
from fedledger.lab.datasets.splits import SPLITS
from fedledger.lab.leakage import SNOOPS
from fedledger.learning.cleansing import CLEANSERS
from fedledger.learning.mending import MENDERS
from fedledger.learning.protections import PROTECTIONS
from fedledger.methods import Section
from fedledger.review import REVIEWS
from fedledger.rows import Row

_KINDS: dict[str, Mapping[str, type[Section]]] = {
    "attack": ATTACKS,
    "leakage": SNOOPS,
    "rule": RULES,
    "screen": SCREENS,
    "review": REVIEWS,
    "cleansing": CLEANSERS,
    "certificate": CERTIFIERS,
    "inspect": INSPECTORS,
    "trace": TRACERS,
    "mend": MENDERS,
    "optimizer": OPTIMIZERS,
    "protection": PROTECTIONS,
    "split": SPLITS,
}


def catalogue() -> list[Row]:
    return [
        {
            "kind": kind,
            "name": name,
            "settings": {setting: field.default for setting, field in method.model_fields.items()},
            "about": (method.__doc__ or "").splitlines()[0],
        }
        for kind, methods in _KINDS.items()
        for name, method in methods.items()
    ]
