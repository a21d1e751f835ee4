"""The stages that a round with hidden updates has before training and after it."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np

from fedledger.answer import Answer, hidden_updates
from fedledger.contracts.archive import Archive
from fedledger.contracts.folding import RoundTrail
from fedledger.errors import Malformed
from fedledger.hiding import homomorphic, unmasking
from fedledger.hiding.circle import Circle
from fedledger.hiding.grid import Total
from fedledger.hiding.stages import HOLDER, REFUSAL, Stage
from fedledger.layout import Array, Weights
from fedledger.model import pack, unpack
from fedledger.notebook import Notebook
from fedledger.wire.messages import SIGNATURE_SIZE

log = logging.getLogger(__name__)

# Puts a question to each of some parties, and gives the replies that came in time.
Ask = Callable[[int, Stage, dict[int, bytes]], dict[int, bytes]]


class Hiding:
    """Each stage's replies are written down, so after a restart it goes on with the same parties."""

    def __init__(self, archive: Archive, notebook: Notebook, ask: Ask) -> None:
        self._archive = archive
        self._notebook = notebook
        self._ask = ask
        self._mode = archive.agreement.terms.aggregation.hiding

    def prepare(self, round: RoundTrail) -> None:
        try:
            if self._mode == "masking":
                unmasking.set_up(self._archive.circle(round.number), partial(self._exchange, round.number))
            elif self._mode:
                self._hand_out_key(self._archive.circle(round.number))
        except Malformed as error:
            log.warning("round %d: the nodes cannot hide their updates: %s", round.number, error)

    def reveal(self, round: RoundTrail, answers: dict[int, Answer]) -> tuple[Total | None, Weights]:
        """The sum, if it can be opened, and what an auditor needs to open it again."""
        if self._mode is None:
            return None, {}
        circle, grid = self._archive.circle(round.number), self._archive.grid(round.number)
        hidden, size, exchange = hidden_updates(answers), grid.layout.size, partial(self._exchange, round.number)
        try:
            if self._mode == "homomorphic":
                return grid.total(*self._decrypted(circle, answers, size)), {}
            transcript = unmasking.recover(circle, unmasking.set_up(circle, exchange), hidden, size, exchange)
            return grid.total(*transcript.unmask(circle, hidden, size)), transcript.findings
        except Malformed as error:
            log.warning("round %d: the sum stays hidden, and the model as it is: %s", round.number, error)
            return None, {}

    def _hand_out_key(self, circle: Circle) -> bytes:
        signed = self._from_holder(circle, Stage.ADVERTISE, b"")
        self._exchange(circle.round, Stage.RECEIVE, dict.fromkeys(circle.members, signed))
        return signed[SIGNATURE_SIZE:]

    def _decrypted(self, circle: Circle, answers: dict[int, Answer], size: int) -> tuple[list[int], Array]:
        nodes, _ = homomorphic.add(self._hand_out_key(circle), hidden_updates(answers), size)
        circle.require_enough(nodes)
        opened = unpack(self._from_holder(circle, Stage.DECRYPT, pack({str(it): answers[it].encode() for it in nodes})))
        if opened.get("nodes") != " ".join(map(str, nodes)).encode() or len(opened.get("sums", b"")) != 4 * size:
            raise Malformed("the first auditor opened another sum")
        return nodes, np.frombuffer(opened["sums"], "<i4")

    def _from_holder(self, circle: Circle, stage: Stage, question: bytes) -> bytes:
        if (reply := self._exchange(circle.round, stage, {HOLDER: question}).get(HOLDER)) is None:
            raise Malformed("the first auditor, who holds the key, gave no reply; it must run `fedledger audit watch`")
        return reply

    def _exchange(self, round: int, stage: Stage, questions: dict[int, bytes]) -> dict[int, bytes]:
        def ask() -> bytes:
            return pack({str(party): it for party, it in self._ask(round, stage, questions).items() if it != REFUSAL})

        return {int(party): reply for party, reply in unpack(self._notebook.once(round, stage, ask)).items()}
