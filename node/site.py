"""`fedledger node`: one node in its own process. It only dials out."""

import logging
import time
from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedledger.config import Config
from fedledger.contracts.archive import Archive
from fedledger.contracts.federation import Reverted
from fedledger.contracts.folding import NodeTrail, RoundTrail
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Place, Status
from fedledger.errors import BadInput, Denied, Failure, Malformed, TaskFault, Unreachable
from fedledger.folder import exclusive
from fedledger.hiding.stages import serve_question
from fedledger.learning.task import Task
from fedledger.node.hiding import hider_for
from fedledger.node.outbox import Outbox
from fedledger.node.participant import Participant
from fedledger.receipts import Receipts
from fedledger.store import NotStored
from fedledger.wire.client import AggregatorClient

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25


class Site:
    """With `relay`, the aggregator posts the node's commitments, and the node spends no gas on a round."""

    def __init__(
        self, config: Config, trail: Trail, key: LocalAccount, folder: Path, data: Path | None, relay: bool
    ) -> None:
        self._task = Task(config)
        self._trail = trail
        self._key = key
        self._folder = folder
        self._data = data
        self._relay = relay
        self._url: str | None = None
        self._answered = 0
        self._was_suspended = False

    def run(self) -> None:
        """Takes part until the federation has finished."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        waiting_for = None
        with exclusive(self._folder):
            while not self._trail.finished:
                try:
                    self._step()
                    waiting_for = None
                except (Unreachable, Denied) as error:
                    if str(error) != waiting_for:
                        log.info("waiting: %s", waiting_for := str(error))
                time.sleep(POLL_SECONDS)
        log.info("the federation has finished")

    def _step(self) -> None:
        trail = self._trail
        trail.refresh()
        if trail.finished:
            return
        node = trail.node_at.get(self._key.address)
        if node is None and not trail.federation.terms.open_registration:
            raise BadInput(f"{self._key.address} is no node here; ask the owner to run `fedledger admit` for it")
        if node and node.status is Status.SUSPENDED:
            # It stays, since the penalty may yet be undone. After a readmission it must be started again to consent.
            self._was_suspended = True
            raise Unreachable(f"node {node.index} is suspended; `fedledger audit node` shows why, and `appeal` objects")
        if node and (
            node.status not in (Status.ADMITTED, Status.ACTIVE)
            or (self._was_suspended and node.status is Status.ADMITTED)
        ):
            raise Failure(
                f"node {node.index} is {node.status}; see `fedledger audit node`, and start again if readmitted"
            )
        if node is None or node.status is Status.ADMITTED:
            self._join(node)
            return
        if trail.url is None:
            raise Unreachable("the aggregator has not announced its address yet")
        if trail.url != self._url:
            self._connect(trail.url)
        round = trail.open_round
        if round is None or node.index not in round.selected:
            return
        if hider := hider_for(self._archive, self._outbox, self._key, node.index, round.number):
            serve_question(self._client, round.number, hider.respond)
        if round.number > self._answered and (hider is None or hider.ready):
            self._take_turn(node.index, round)
            self._answered = round.number

    def _connect(self, url: str) -> None:
        domain = self._trail.federation.domain
        self._client = AggregatorClient(url, domain, self._key)
        archive = self._archive = Archive(self._trail, self._client)
        self._outbox = Outbox.of(self._folder, archive)
        self._participant = Participant(self._task, archive, self._outbox)
        self._url = url

    def _join(self, node: NodeTrail | None) -> None:
        trail, config = self._trail, self._task.config
        trail.require(config)
        stake = 0 if node and node.place is Place.STAKED else trail.federation.terms.stake
        trail.federation.send(self._key, "join", value=stake)
        log.info("joined, with a stake of %s ether", config.terms.money.stake)

    def _take_turn(self, index: int, round: RoundTrail) -> None:
        number, federation = round.number, self._trail.federation
        kept = self._outbox.kept(self._key, index, number)
        if not kept and (index in round.commitments or self._client.has_answer(number)):
            log.warning("round %d: already answered, from another folder; not answering twice", number)
            return
        try:
            turn = self._participant.answer(self._key, index, self._data or self._task.config.data_of(index), number)
        except (Malformed, NotStored) as error:
            log.warning("round %d: refusing to train: %s", number, error)
            return
        if excuse := turn.excuse:
            trace = excuse.__cause__ if isinstance(excuse, TaskFault) else None
            log.warning("round %d: abstaining: %s", number, excuse, exc_info=trace)
        try:
            if not self._relay and index not in round.commitments:
                federation.send(self._key, "commit", number, turn.answer.root)
            receipt = self._client.upload(number, turn.answer.encode())
        except (Reverted, Denied) as error:
            log.warning("round %d: the answer was not taken, which costs no stake: %s", number, error)
            return
        if federation.domain.receipt(number, index, turn.answer.root).signer(receipt) != round.aggregator:
            raise Failure(f"the receipt for round {number} is not signed by the aggregator")
        Receipts(self._folder, federation.domain).keep(number, turn.answer.root, receipt)
        log.info("round %d: answered", number)
