"""Every built-in method, described from its own class."""

from fedledger.aggregator.rules import RULES
from fedledger.aggregator.screens import SCREENS
from fedledger.lab.attacks import ATTACKS
from fedledger.lab.datasets.splits import SPLITS
from fedledger.rows import Row


def catalogue() -> list[Row]:
    return [
        {
            "kind": kind,
            "name": name,
            "settings": {setting: field.default for setting, field in method.model_fields.items()},
            "about": (method.__doc__ or "").splitlines()[0],
        }
        for kind, methods in (("attack", ATTACKS), ("rule", RULES), ("screen", SCREENS), ("split", SPLITS))
        for name, method in methods.items()
    ]
