"""Ways to take a backdoor out of a finished model."""

from fedledger.learning.mending.mender import Mender
from fedledger.learning.mending.pruning import Pruning
from fedledger.learning.mending.reverse import Reverse

MENDERS: dict[str, type[Mender]] = {"pruning": Pruning, "reverse": Reverse}
