"""A federation's history, folded from its events. Every party reads the chain through this."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from contextlib import suppress

from eth_account.signers.local import LocalAccount

from fedledger.agreement import Agreement
from fedledger.code import code_hash
from fedledger.config import Config
from fedledger.contracts.events import read_events
from fedledger.contracts.federation import Federation, Reverted
from fedledger.contracts.folding import Folded, NodeTrail, RoundTrail
from fedledger.contracts.values import ChainTerms, Place, RoundData, Status
from fedledger.document import from_hex, to_hex
from fedledger.errors import BadInput, Malformed, Unreachable
from fedledger.seeds import select
from fedledger.store import AGREEMENT, Source, read_hashed


class Trail(Folded):
    block: int

    def __init__(self, federation: Federation) -> None:
        self.federation = federation
        self._lock = threading.Lock()
        self._seen: str | None = None
        try:
            self._start_over()
        except Reverted:
            raise BadInput(f"the contract at {federation.address} is no federation") from None
        self.refresh()
        if not self.deployment:
            raise Unreachable("the contract's deployment is not confirmed yet; try again shortly")

    def refresh(self) -> None:
        """Reads on to the last confirmed block. After a reorganisation it reads everything again."""
        connection = self.federation.connection
        with self._lock:
            if self._seen and connection.block_hash(self.block) != self._seen:
                self._start_over()
            if (head := connection.confirmed()) > self.block:
                seen = None if connection.embedded else connection.block_hash(head)
                for event in list(read_events(self.federation, self.block + 1, head)):
                    self.apply(event)
                self.block, self._seen = head, seen

    def attempt(self, key: LocalAccount, function: str, *arguments: object) -> None:
        """Sends a transaction that the contract may rightly refuse, and reads on."""
        with suppress(Reverted):
            self.federation.send(key, function, *arguments)
        self.refresh()

    def _start_over(self) -> None:
        self.block = self.federation.read("deployedAt") - 1
        self._seen = None
        self.clear()

    @property
    def bonded(self) -> bool:
        return self.bonds.get(self.aggregator) is Place.STAKED

    def holds(self, block_hash: str) -> bool:
        connection, wanted = self.federation.connection, to_hex(from_hex(block_hash))
        block = connection.request("eth_getBlockByHash", wanted, False)
        # A node also serves blocks that a reorganisation left behind, so the hash is looked up again by number.
        return bool(block) and connection.block_hash(int(block["number"], 16)) == wanted

    def finalised(self, number: int) -> RoundTrail:
        if not 1 <= number <= len(self.rounds) or self.rounds[number - 1].outcome is None:
            raise BadInput(f"there is no finalised round {number}; the latest model is that of round {self.tip}")
        return self.rounds[number - 1]

    def data(self, round: RoundTrail) -> RoundData:
        assert round.outcome
        return RoundData(self.model_hash(round.parent), round.outcome, round.entries)

    def require_aggregator(self, address: str) -> None:
        if address != self.aggregator:
            raise BadInput(f"{address} is not this federation's aggregator; use the key of {self.aggregator}")

    def require_auditor(self, address: str) -> None:
        if address not in self.auditors:
            raise BadInput(f"{address} is no auditor of this federation; use an auditor's keystore")

    def is_insider(self, address: str) -> bool:
        """Whether an account may read updates and secrets."""
        return address == self.aggregator or address in self.auditors

    def may_read_models(self, node: NodeTrail) -> bool:
        """While it is active, or if it stayed active until the run ended."""
        return node.status_at(self.finished or self.block) is Status.ACTIVE and node.status is not Status.BANNED

    def model_hash(self, round: int) -> str:
        """Round 0 is the starting model."""
        outcome = self.rounds[round - 1].outcome if round else None
        return outcome.model_hash if outcome else self.hashes.first_model

    def agreement(self, source: Source) -> Agreement:
        """The agreement from a store, once it is known to be the one that the contract enforces."""
        agreement = Agreement.decode(read_hashed(source, AGREEMENT, self.hashes.agreement))
        enforced = self.federation.terms
        if self.extended_to is not None:
            enforced = enforced._replace(rounds=agreement.terms.rounds)
        expected = ChainTerms.of(agreement)
        # Another machine's logarithms may round the last millionth of epsilon the other way.
        if (
            abs(enforced.epsilon - expected.epsilon) > 1
            or enforced._replace(epsilon=0) != expected._replace(epsilon=0)
            or self.federation.policy() != agreement.policy
            or (self.hashes.code, self.hashes.validation) != (agreement.code, agreement.validation)
        ):
            raise Malformed("the contract enforces other terms than the agreement states")
        return agreement

    def require(self, config: Config) -> None:
        """What a party that may not read the store yet can check: that the chain holds its config's hashes."""
        if (config.terms.hash, code_hash(config.code_files)) != (self.hashes.config, self.hashes.code):
            raise BadInput(f"{config.path} or its task is not what this federation agreed on; ask the owner for both")

    def draw(self, seed: bytes, round: int, basis: int, count: int) -> list[int]:
        """The nodes that a round must select: of those active at block `basis`, with privacy budget left."""
        eligible = {
            node.index: bisect_left(node.selections, round)
            for node in self.nodes
            if node.status_at(basis) is Status.ACTIVE and bisect_left(node.turns, round) < self.federation.terms.turns
        }
        return select(seed, eligible, count)

    def most_turns(self, round: int, joining: Collection[int]) -> int:
        """The turns of the most-used node, once `joining` have taken part in `round`."""
        return max(bisect_left(node.turns, round) + (node.index in joining) for node in self.nodes)

    def most_selections(self, round: int) -> int:
        return max(bisect_right(node.selections, round) for node in self.nodes)
