"""Screens: the defences that score each update, and turn scores into weights and into evidence for slashing."""

from fedledger.aggregator.screens.accuracy import ValidationAccuracy
from fedledger.aggregator.screens.alignins import AlignIns
from fedledger.aggregator.screens.backdoor.screen import Backdoor
from fedledger.aggregator.screens.deepsight import DeepSight
from fedledger.aggregator.screens.flame import Flame
from fedledger.aggregator.screens.foolsgold import FoolsGold
from fedledger.aggregator.screens.free_riding import FreeRiding
from fedledger.aggregator.screens.learned.autoencoder import Autoencoder, Spectral
from fedledger.aggregator.screens.learned.dagmm import Dagmm, StdDagmm
from fedledger.aggregator.screens.loss_monitor import LossMonitor
from fedledger.aggregator.screens.pdgan import Pdgan
from fedledger.aggregator.screens.poisoning.screen import Poisoning
from fedledger.aggregator.screens.screen import Screen
from fedledger.aggregator.screens.sniper import Sniper
from fedledger.aggregator.screens.sybil.screen import Sybil

SCREENS: dict[str, type[Screen]] = {
    "free-riding": FreeRiding,
    "sybil": Sybil,
    "poisoning": Poisoning,
    "backdoor": Backdoor,
    "flame": Flame,
    "foolsgold": FoolsGold,
    "sniper": Sniper,
    "deepsight": DeepSight,
    "alignins": AlignIns,
    "autoencoder": Autoencoder,
    "spectral": Spectral,
    "dagmm": Dagmm,
    "std-dagmm": StdDagmm,
    "loss-monitor": LossMonitor,
    "validation-accuracy": ValidationAccuracy,
    "pdgan": Pdgan,
}
DEFAULT_SCREENS = ("free-riding", "sybil", "poisoning", "backdoor")
