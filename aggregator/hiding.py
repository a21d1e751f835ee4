"""The aggregator's side of secure aggregation: the stages before a round's training, and those after it."""

import logging
from collections.abc import Callable
from functools import partial

from fedledger.answer import Answer, hidden_updates
from fedledger.contracts.archive import Archive
from fedledger.contracts.folding import RoundTrail
from fedledger.document import to_hex
from fedledger.errors import Malformed
from fedledger.hiding import unmasking
from fedledger.hiding.aborts import Aborts
from fedledger.hiding.circle import Circle, TooFew
from fedledger.hiding.grid import Total
from fedledger.hiding.signed_sum import SignedSum
from fedledger.hiding.stages import HOLDER, REFUSAL, Stage
from fedledger.layout import Weights
from fedledger.model import pack, unpack
from fedledger.notebook import Notebook
from fedledger.wire.messages import SIGNATURE_SIZE

log = logging.getLogger(__name__)

# Puts a question to each of some parties, and gives the replies that came in time.
Ask = Callable[[int, Stage, dict[int, bytes]], dict[int, bytes]]


class Hiding:
    """Runs the stages. Their replies are written down, so after a restart it goes on with the same parties."""

    def __init__(self, archive: Archive, notebook: Notebook, ask: Ask) -> None:
        self._archive = archive
        self._notebook = notebook
        self._ask = ask
        self._mode = archive.agreement.terms.aggregation.hiding

    def prepare(self, round: RoundTrail) -> None:
        """Gives the nodes what they need to hide their updates."""
        try:
            if self._mode == "masking":
                unmasking.set_up(self._archive.circle(round.number), partial(self._exchange, round.number))
            elif self._mode:
                self._hand_out_key(self._archive.circle(round.number))
        except Malformed as error:
            log.warning("round %d: the nodes cannot hide their updates: %s", round.number, error)

    def reveal(self, round: RoundTrail, answers: dict[int, Answer]) -> tuple[Total | None, Weights]:
        """Returns the sum with the evidence for it, or else None with the evidence that it was not opened."""
        if self._mode is None:
            return None, {}
        circle, grid = self._archive.circle(round.number), self._archive.grid(round.number)
        hidden, size, exchange = hidden_updates(answers), grid.layout.size, partial(self._exchange, round.number)
        try:
            quorum = self._archive.agreement.terms.quorum_of(len(round.selected))
            if len(answers) < quorum:
                raise TooFew(f"only {len(answers)} nodes answered, and the agreed quorum is {quorum}")
            if self._mode == "homomorphic":
                opened = self._decrypted(circle, answers, size)
                return grid.total(opened.nodes, opened.sums), opened.findings
            transcript = unmasking.recover(circle, unmasking.set_up(circle, exchange), hidden, size, exchange)
            return grid.total(*transcript.unmask(circle, hidden, size)), transcript.findings
        except Malformed as error:
            log.warning("round %d: the sum stays hidden, and the model as it is: %s", round.number, error)
            return None, self._abort(circle).findings

    def _hand_out_key(self, circle: Circle) -> None:
        signed_key = self._from_holder(circle, Stage.ADVERTISE, b"")
        self._exchange(circle.round, Stage.RECEIVE, dict.fromkeys(circle.members, signed_key))

    def _decrypted(self, circle: Circle, answers: dict[int, Answer], size: int) -> SignedSum:
        hidden = hidden_updates(answers)
        circle.require_enough(hidden)
        question = pack({str(node): answers[node].encode() for node in hidden})
        opened = SignedSum.decode(self._from_holder(circle, Stage.DECRYPT, question))
        opened.check(circle, hidden, size)
        return opened

    def _abort(self, circle: Circle) -> Aborts:
        parties = [*circle.members, HOLDER] if self._mode == "homomorphic" else list(circle.members)
        replies = self._exchange(circle.round, Stage.ABORT, dict.fromkeys(parties, b""))
        return Aborts(signatures={party: to_hex(it) for party, it in replies.items() if len(it) == SIGNATURE_SIZE})

    def _from_holder(self, circle: Circle, stage: Stage, question: bytes) -> bytes:
        reply = self._exchange(circle.round, stage, {HOLDER: question}).get(HOLDER)
        if reply is None:
            raise Malformed(
                "the first auditor, who holds the key, refused or gave no reply; it must run `fedledger audit watch`"
            )
        return reply

    def _exchange(self, round: int, stage: Stage, questions: dict[int, bytes]) -> dict[int, bytes]:
        def ask() -> bytes:
            return pack({str(party): it for party, it in self._ask(round, stage, questions).items() if it != REFUSAL})

        return {int(party): reply for party, reply in unpack(self._notebook.once(round, stage, ask)).items()}
