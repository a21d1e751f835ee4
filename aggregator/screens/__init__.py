"""Screens turn updates into scores, and scores into weights and evidence."""

from fedledger.aggregator.screens.backdoor import Backdoor
from fedledger.aggregator.screens.free_riding import FreeRiding
from fedledger.aggregator.screens.poisoning import Poisoning
from fedledger.aggregator.screens.screen import Screen
from fedledger.aggregator.screens.sybil import Sybil

SCREENS: dict[str, type[Screen]] = {
    "free-riding": FreeRiding,
    "sybil": Sybil,
    "poisoning": Poisoning,
    "backdoor": Backdoor,
}
DEFAULT_SCREENS = ("free-riding", "sybil", "poisoning", "backdoor")
