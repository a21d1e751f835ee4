"""The stages of secure aggregation, and how a party answers the aggregator's request in each."""

import logging
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING

from eth_account.signers.local import LocalAccount

from fedledger.errors import Malformed
from fedledger.protocol.channel import REFUSAL
from fedledger.secure_aggregation.graph import SecAggGraph

if TYPE_CHECKING:
    from fedledger.storage.write_ahead_log import WriteAheadLog

log = logging.getLogger(__name__)


class SecAggStage(StrEnum):
    """A step of secure aggregation. Masking uses the first five in order, and homomorphic sums three."""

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

    opening_stage: SecAggStage

    def __init__(
        self,
        graph: SecAggGraph,
        write_ahead_log: "WriteAheadLog",
        key: LocalAccount,
        stages: dict[SecAggStage, Callable[[bytes], bytes]],
    ) -> None:
        self.graph = graph
        self.write_ahead_log = write_ahead_log
        self.key = key
        self._stages = {str(stage): reply for stage, reply in (stages | {SecAggStage.ABORT: self._abort}).items()}

    @property
    def ready(self) -> bool:
        """Whether it has all that it needs to hide an update."""
        return self.write_ahead_log.read(self.graph.round, f"{SecAggStage.RECEIVE}.question") is not None

    def respond(self, stage: str, question: bytes) -> bytes:
        """Returns the reply to a stage's question, or `REFUSAL`."""
        round = self.graph.round

        def first_time() -> bytes:
            earlier = self.write_ahead_log.read(round, f"{stage}.question")
            reply = self._stages[stage](question if earlier is None else earlier)
            # No later stage needs the ciphertexts.
            if stage != SecAggStage.DECRYPT:
                self.write_ahead_log.once(round, f"{stage}.question", lambda: question)
            return reply

        try:
            if stage not in self._stages:
                raise Malformed("there is no such stage")
            if self.write_ahead_log.has_left(round):
                raise Malformed("the round is over")
            if stage == self.opening_stage and self.write_ahead_log.read(round, SecAggStage.ABORT) is not None:
                raise Malformed("it has signed that the sum stays closed")
            return self.write_ahead_log.once(round, stage, first_time)
        except Malformed as error:
            log.warning("round %d: refusing the stage %r: %s", round, stage, error)
            return REFUSAL

    def asked(self, stage: SecAggStage) -> bytes:
        """Returns the request of an earlier stage, which this party has checked."""
        question = self.write_ahead_log.read(self.graph.round, f"{stage}.question")
        if question is None:
            raise Malformed(f"it had no part in the stage {stage} of hiding")
        return question

    def _abort(self, _: bytes) -> bytes:
        round, stage = self.graph.round, self.opening_stage
        replied = self.write_ahead_log.read(round, stage) not in (None, REFUSAL)
        # A crash may come between the note of a question and that of its reply.
        accepted = self.write_ahead_log.read(round, f"{stage}.question") is not None
        if replied or accepted:
            raise Malformed("it cannot sign that it kept the sum closed")
        return self.graph.statement(SecAggStage.ABORT, b"").sign(self.key)
