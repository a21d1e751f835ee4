"""Steps that a node takes to give less away. They compose, and none gives a guarantee."""

from fedledger.config import Terms
from fedledger.learning.protections.blur_lus import BlurLus
from fedledger.learning.protections.protection import Protection
from fedledger.learning.protections.shadow import FedDsd
from fedledger.learning.protections.soteria import Soteria
from fedledger.learning.protections.updates import Clip, Compress, Noise

PROTECTIONS: dict[str, type[Protection]] = {
    "noise": Noise,
    "clip": Clip,
    "compress": Compress,
    "soteria": Soteria,
    "blur-lus": BlurLus,
    "feddsd": FedDsd,
}


def protections_of(terms: Terms) -> list[Protection]:
    return [method.build(PROTECTIONS, "training.protections") for method in terms.training.protections]
