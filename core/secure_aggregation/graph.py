"""Who takes part in hiding one round's updates, who masks with whom, and how many must stay."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache

from fedledger.crypto.eip712 import Domain, Message
from fedledger.crypto.seeds import derive
from fedledger.errors import Malformed

_FULL_GRAPH_UP_TO = 128
_FAILURE = 2.0**-30


class TooFewNodes(Malformed):
    """A sum of fewer updates could give one of them away."""


@dataclass(frozen=True)
class SecAggGraph:
    """The neighbour graph of one round of secure aggregation.

    `members` gives each selected node's address. `seed` is public, and orders them on a ring (Bell 2020).

    `agreed` is the agreed size of a round. The aggregator names the members, and must gain nothing by naming few.
    """

    domain: Domain
    round: int
    members: dict[int, str]
    seed: bytes
    agreed: int

    @property
    def size(self) -> int:
        """The round's size, from which its thresholds follow."""
        return max(self.agreed, len(self.members))

    @property
    def quorum(self) -> int:
        """The fewest updates that a sum may hold. Up to a third may drop out."""
        return self.size - self.size // 3

    @property
    def threshold(self) -> int:
        """The shares that open one secret."""
        return reach_and_threshold(self.size)[1]

    def neighbours(self, node: int) -> set[int]:
        """Returns the nodes that hold shares of a node's secrets. The node itself is one of them."""
        ring, reach, place = self._ring, reach_and_threshold(self.size)[0], self._ring.index(node)
        return {ring[(place + step) % len(ring)] for step in range(-reach, reach + 1)}

    def require_enough(self, nodes: Collection[int]) -> None:
        """Raises unless a sum of these nodes' updates hides each one.

        Two wide gaps would cut the ring in two, and each part's sum could be read alone.
        """
        if not self.members.keys() >= set(nodes) or len(set(nodes)) != len(nodes):
            raise Malformed("the list holds a node twice, or one that is not in the round")
        if len(nodes) < self.quorum:
            raise TooFewNodes(f"only {len(nodes)} of {self.size} nodes are left, and {self.quorum} are needed")
        present, size = set(nodes), len(self._ring)
        places = [place for place, node in enumerate(self._ring) if node in present]
        gaps = [(after - before) % size for before, after in zip(places, [*places[1:], places[0]], strict=True)]
        if sum(gap > reach_and_threshold(self.size)[0] for gap in gaps) > 1:
            raise TooFewNodes("the nodes that are left fall into groups that share no mask")

    def statement(self, subject: str, content: bytes) -> Message:
        """Returns the message by which a party signs something about this round."""
        return self.domain.statement(self.round, subject, content)

    def signed(self, node: int, subject: str, content: bytes, signature: bytes) -> bool:
        """Whether a node of the round signed that statement."""
        return (
            node in self.members and _signer(self.domain, self.round, subject, content, signature) == self.members[node]
        )

    @cached_property
    def _ring(self) -> list[int]:
        return _ring(derive(self.seed, self.domain.name, self.round), tuple(self.members))


@lru_cache
def reach_and_threshold(size: int) -> tuple[int, int]:
    """How far a node's masks reach on each side, and the threshold.

    In a large round, the least at which no neighbourhood is likely to lack a threshold of survivors when a third
    drop out, or to hold a threshold of the tenth that may collude with the aggregator.
    """
    if size <= _FULL_GRAPH_UP_TO:
        return size // 2, size - size // 3
    from scipy.stats import hypergeom

    for reach in range(16, size // 2):
        threshold = int(hypergeom.isf(_FAILURE / size, size - 1, size // 10, 2 * reach)) + 1
        lacking = hypergeom.cdf(threshold - 1, size - 1, size - 1 - size // 3, 2 * reach)
        if lacking <= _FAILURE / size and (1 / 3 + 1 / 10) ** reach <= _FAILURE / size:
            return reach, threshold
    return size // 2, size - size // 3


# A process that hosts many nodes would otherwise do these again for each of them.
@lru_cache(maxsize=4096)
def _signer(domain: Domain, round: int, subject: str, content: bytes, signature: bytes) -> str | None:
    return domain.statement(round, subject, content).signer(signature)


@lru_cache(maxsize=1)
def _ring(seed: bytes, nodes: tuple[int, ...]) -> list[int]:
    return sorted(nodes, key=lambda node: derive(seed, node))
