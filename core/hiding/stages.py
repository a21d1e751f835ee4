"""The questions that the aggregator puts to the other parties while it sums hidden updates."""

import logging
from collections.abc import Callable
from enum import StrEnum

from eth_account.signers.local import LocalAccount

from fedledger import notes
from fedledger.agreement import Agreement
from fedledger.answer import HEADER_SIZE, answer_size
from fedledger.errors import Denied, Malformed
from fedledger.hiding import homomorphic
from fedledger.hiding.circle import Circle
from fedledger.notebook import Notebook
from fedledger.wire.client import AggregatorClient

log = logging.getLogger(__name__)

# Stands for the auditor who holds the homomorphic key, where a node's index would.
HOLDER = -1
REFUSAL = b"refused"


class Stage(StrEnum):
    ADVERTISE = "advertise"
    SHARE = "share"
    RECEIVE = "receive"
    CONFIRM = "confirm"
    UNMASK = "unmask"
    DECRYPT = "decrypt"
    ABORT = "abort"


class Party:
    """A node or the key holder in one round. It answers each stage once; asked again, it gives the same reply.

    It either takes part in its `opening_stage`, which helps to open the sum, or signs that it did not. Never both.
    """

    opening_stage: Stage

    def __init__(
        self, circle: Circle, notebook: Notebook, key: LocalAccount, stages: dict[Stage, Callable[[bytes], bytes]]
    ) -> None:
        self.circle = circle
        self.notebook = notebook
        self.key = key
        self._stages = {str(stage): reply for stage, reply in (stages | {Stage.ABORT: self._abort}).items()}

    @property
    def ready(self) -> bool:
        """Whether it has all that it needs to hide an update."""
        return self.notebook.read(self.circle.round, f"{Stage.RECEIVE}.question") is not None

    def respond(self, stage: str, question: bytes) -> bytes:
        """Returns the reply to a stage's question, or `REFUSAL`."""
        round = self.circle.round

        def first_time() -> bytes:
            earlier = self.notebook.read(round, f"{stage}.question")
            reply = self._stages[stage](question if earlier is None else earlier)
            # No later stage needs the ciphertexts.
            if stage != Stage.DECRYPT:
                self.notebook.once(round, f"{stage}.question", lambda: question)
            return reply

        try:
            if stage not in self._stages:
                raise Malformed("there is no such stage")
            if self.notebook.has_left(round):
                raise Malformed("the round is over")
            if stage == self.opening_stage and self.notebook.read(round, Stage.ABORT) is not None:
                raise Malformed("it has signed that the sum stays closed")
            return self.notebook.once(round, stage, first_time)
        except Malformed as error:
            log.warning("round %d: refusing the stage %r: %s", round, stage, error)
            return REFUSAL

    def asked(self, stage: Stage) -> bytes:
        """The question of an earlier stage, which this party has checked."""
        if (question := self.notebook.read(self.circle.round, f"{stage}.question")) is None:
            raise Malformed(f"it had no part in the stage {stage} of hiding")
        return question

    def _abort(self, _: bytes) -> bytes:
        round, stage = self.circle.round, self.opening_stage
        replied = self.notebook.read(round, stage) not in (None, REFUSAL)
        # A crash may come between the note of a question and that of its reply.
        accepted = self.notebook.read(round, f"{stage}.question") is not None
        if replied or accepted:
            raise Malformed("it cannot sign that it kept the sum closed")
        return self.circle.statement(Stage.ABORT, b"").sign(self.key)


def serve_question(client: AggregatorClient, round: int, respond: Callable[[str, bytes], bytes]) -> None:
    """Fetches the aggregator's question to this party, if it has one, and sends the reply."""
    try:
        question = client.question(round)
        if question:
            client.reply(round, question[0], respond(*question))
    except Denied as error:
        log.warning("round %d: %s", round, error)


def largest_answer(agreement: Agreement) -> int:
    if (hiding := agreement.terms.aggregation.hiding) is None:
        return answer_size(agreement.layout) + notes.MAX_BYTES
    size = agreement.layout.size
    return HEADER_SIZE + (32 + 4 * size if hiding == "masking" else homomorphic.largest(size))


def largest_reply(agreement: Agreement, party: int) -> int:
    return 512 * agreement.terms.round_size + (2**20 + 4 * agreement.layout.size if party == HOLDER else 1024)
