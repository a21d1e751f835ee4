"""The aggregator's side of secure aggregation: the stages before a round's training, and those after it."""

import logging
from collections.abc import Callable
from functools import partial

from fedledger.contracts.indexer import RoundState
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.crypto.eip712 import SIGNATURE_SIZE
from fedledger.errors import Malformed
from fedledger.protocol.document import to_hex
from fedledger.protocol.layout import Weights
from fedledger.protocol.model_file import pack, unpack
from fedledger.protocol.submission import Submission, hidden_updates
from fedledger.secure_aggregation import masking_server
from fedledger.secure_aggregation.aborts import Aborts
from fedledger.secure_aggregation.fixed_point import OpenedSum
from fedledger.secure_aggregation.graph import SecAggGraph, TooFewNodes
from fedledger.secure_aggregation.signed_sum import SignedSum
from fedledger.secure_aggregation.stages import DECRYPTOR_ID, REFUSAL, SecAggStage
from fedledger.storage.write_ahead_log import WriteAheadLog

log = logging.getLogger(__name__)

# Puts a question to each of some parties, and gives the replies that came in time.
Ask = Callable[[int, SecAggStage, dict[int, bytes]], dict[int, bytes]]


class SecureAggregation:
    """Runs the stages. Their replies are written down, so after a restart it goes on with the same parties."""

    def __init__(self, verified_store: VerifiedStore, write_ahead_log: WriteAheadLog, ask: Ask) -> None:
        self._verified_store = verified_store
        self._write_ahead_log = write_ahead_log
        self._ask = ask
        self._mode = verified_store.agreement.terms.aggregation.hiding

    def prepare(self, round: RoundState) -> None:
        """Gives the nodes what they need to hide their updates."""
        try:
            if self._mode == "masking":
                masking_server.set_up(self._verified_store.graph(round.number), partial(self._exchange, round.number))
            elif self._mode:
                self._hand_out_key(self._verified_store.graph(round.number))
        except Malformed as error:
            log.warning("round %d: the nodes cannot hide their updates: %s", round.number, error)

    def reveal(self, round: RoundState, submissions: dict[int, Submission]) -> tuple[OpenedSum | None, Weights]:
        """Returns the sum with the evidence for it, or else None with the evidence that it was not opened."""
        if self._mode is None:
            return None, {}
        graph, grid = self._verified_store.graph(round.number), self._verified_store.grid(round.number)
        hidden, size, exchange = hidden_updates(submissions), grid.layout.size, partial(self._exchange, round.number)
        try:
            quorum = self._verified_store.agreement.terms.quorum_of(len(round.selected))
            if len(submissions) < quorum:
                raise TooFewNodes(f"only {len(submissions)} nodes answered, and the agreed quorum is {quorum}")
            if self._mode == "homomorphic":
                opened = self._decrypted(graph, submissions, size)
                return grid.total(opened.nodes, opened.sums), opened.findings
            transcript = masking_server.recover(graph, masking_server.set_up(graph, exchange), hidden, size, exchange)
            return grid.total(*transcript.unmask(graph, hidden, size)), transcript.findings
        except Malformed as error:
            log.warning("round %d: the sum stays hidden, and the model as it is: %s", round.number, error)
            return None, self._abort(graph).findings

    def _hand_out_key(self, graph: SecAggGraph) -> None:
        signed_key = self._from_holder(graph, SecAggStage.ADVERTISE, b"")
        self._exchange(graph.round, SecAggStage.RECEIVE, dict.fromkeys(graph.members, signed_key))

    def _decrypted(self, graph: SecAggGraph, submissions: dict[int, Submission], size: int) -> SignedSum:
        hidden = hidden_updates(submissions)
        graph.require_enough(hidden)
        question = pack({str(node): submissions[node].encode() for node in hidden})
        opened = SignedSum.decode(self._from_holder(graph, SecAggStage.DECRYPT, question))
        opened.check(graph, hidden, size)
        return opened

    def _abort(self, graph: SecAggGraph) -> Aborts:
        parties = [*graph.members, DECRYPTOR_ID] if self._mode == "homomorphic" else list(graph.members)
        replies = self._exchange(graph.round, SecAggStage.ABORT, dict.fromkeys(parties, b""))
        return Aborts(signatures={party: to_hex(it) for party, it in replies.items() if len(it) == SIGNATURE_SIZE})

    def _from_holder(self, graph: SecAggGraph, stage: SecAggStage, question: bytes) -> bytes:
        reply = self._exchange(graph.round, stage, {DECRYPTOR_ID: question}).get(DECRYPTOR_ID)
        if reply is None:
            raise Malformed(
                "the first auditor, who holds the key, refused or gave no reply; it must run `fedledger audit watch`"
            )
        return reply

    def _exchange(self, round: int, stage: SecAggStage, questions: dict[int, bytes]) -> dict[int, bytes]:
        def ask() -> bytes:
            return pack({str(party): it for party, it in self._ask(round, stage, questions).items() if it != REFUSAL})

        return {int(party): reply for party, reply in unpack(self._write_ahead_log.once(round, stage, ask)).items()}
