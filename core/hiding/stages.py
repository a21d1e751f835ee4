"""The questions that the aggregator puts to the other parties while it sums hidden updates."""

import logging
from collections.abc import Callable
from enum import StrEnum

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


class Party:
    """Answers each stage of a round once. Asked again, even something else, it gives the same reply."""

    def __init__(self, circle: Circle, notebook: Notebook, stages: dict[Stage, Callable[[bytes], bytes]]) -> None:
        self.circle = circle
        self.notebook = notebook
        self._stages = {str(stage): reply for stage, reply in stages.items()}

    @property
    def ready(self) -> bool:
        """Whether it has all that it needs to hide an update."""
        return self.notebook.read(self.circle.round, f"{Stage.RECEIVE}.question") is not None

    def respond(self, stage: str, question: bytes) -> bytes:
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
            return self.notebook.once(round, stage, first_time)
        except Malformed as error:
            log.warning("round %d: refusing the stage %r: %s", round, stage, error)
            return REFUSAL

    def asked(self, stage: Stage) -> bytes:
        """The question of an earlier stage, which this party has checked."""
        if (question := self.notebook.read(self.circle.round, f"{stage}.question")) is None:
            raise Malformed(f"it had no part in the stage {stage} of hiding")
        return question


def serve_question(client: AggregatorClient, round: int, respond: Callable[[str, bytes], bytes]) -> None:
    try:
        if question := client.question(round):
            client.reply(round, question[0], respond(*question))
    except Denied as error:
        log.warning("round %d: %s", round, error)


def largest_answer(agreement: Agreement) -> int:
    if (hiding := agreement.terms.aggregation.hiding) is None:
        return answer_size(agreement.layout) + notes.MAX_BYTES
    size = agreement.layout.size
    return HEADER_SIZE + (32 + 4 * size if hiding == "masking" else homomorphic.largest(size))


def largest_reply(agreement: Agreement, party: int) -> int:
    return 256 * agreement.terms.round_size + (2**20 + 4 * agreement.layout.size if party == HOLDER else 1024)
