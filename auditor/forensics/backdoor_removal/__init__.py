"""Ways to take a backdoor out of a finished model."""

from fedledger.auditor.forensics.backdoor_removal.pruning import Pruning
from fedledger.auditor.forensics.backdoor_removal.remover import BackdoorRemover
from fedledger.auditor.forensics.backdoor_removal.reverse import Reverse

REMOVERS: dict[str, type[BackdoorRemover]] = {"pruning": Pruning, "reverse": Reverse}
