"""Defences against gradient leakage, which run at the node. They compose, and none gives a guarantee."""

from fedledger.config.schema import Terms
from fedledger.privacy.leakage_defences.blur_lus import BlurLus
from fedledger.privacy.leakage_defences.fed_dsd import FedDsd
from fedledger.privacy.leakage_defences.protection import Protection
from fedledger.privacy.leakage_defences.soteria import Soteria
from fedledger.privacy.leakage_defences.updates import Clip, Compress, Noise

PROTECTIONS: dict[str, type[Protection]] = {
    "noise": Noise,
    "clip": Clip,
    "compress": Compress,
    "soteria": Soteria,
    "blur-lus": BlurLus,
    "feddsd": FedDsd,
}


def protections_of(terms: Terms) -> list[Protection]:
    """Builds the protections that the terms name, in their order."""
    return [method.build(PROTECTIONS, "training.protections") for method in terms.training.protections]
