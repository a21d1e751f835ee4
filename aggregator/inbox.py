"""The answers to the open round. A receipt is signed only once its answer is on disk."""

import threading

from eth_account.signers.local import LocalAccount

from fedledger.answer import Answer, Slot
from fedledger.contracts.archive import Archive
from fedledger.contracts.folding import NodeTrail, RoundTrail
from fedledger.contracts.values import Status
from fedledger.errors import NotWanted
from fedledger.folder import Folder
from fedledger.record import Part
from fedledger.store import round_file, update_file


class Inbox:
    """Checks and stores each node's answer, and signs its receipt."""

    def __init__(self, archive: Archive, folder: Folder, key: LocalAccount) -> None:
        self._archive = archive
        self._trail = archive.trail
        self._folder = folder
        self._store = folder.store
        self._key = key
        self._lock = threading.Lock()
        self._round = 0
        self._closed = folder.closed_round()
        self._answers: dict[int, Answer] = {}
        self.conflicts: dict[int, tuple[Answer, Answer]] = {}

    def answers(self, round: RoundTrail) -> dict[int, Answer]:
        """The round's answers, less any whose node has put another commitment on chain."""
        with self._lock:
            answers = self._load(round)
            return {node: it for node, it in answers.items() if it.root == round.commitments.get(node, it.root)}

    def closed(self, round: RoundTrail) -> bool:
        return round.number <= self._closed

    def wanted(self, number: int, node: NodeTrail) -> RoundTrail:
        round = self._trail.open_round
        if round is None or round.number != number or self.closed(round):
            raise NotWanted(f"round {number} is not open")
        if node.index not in round.selected or node.status is not Status.ACTIVE:
            raise NotWanted(f"node {node.index} has no turn in round {number}")
        return round

    def accept(self, number: int, node: NodeTrail, data: bytes) -> bytes:
        """Gives the receipt. Sending the same answer again gives it again."""
        domain = self._trail.federation.domain
        answer = self._archive.light(self._archive.decode(Slot(domain, number, node.index), data))
        with self._lock:
            round = self.wanted(number, node)
            earlier = self._load(round).get(node.index)
            if earlier and earlier.root != answer.root:
                self.conflicts[node.index] = earlier, answer
            if answer.root != round.commitments.get(node.index, (earlier or answer).root):
                raise NotWanted(f"node {node.index} has committed to another update in round {number}")
            if earlier is None or earlier.root != answer.root:
                self._store.write(update_file(number, node.index), data)
                self._answers[node.index] = answer
        return domain.receipt(number, node.index, answer.root).sign(self._key)

    def close(self, round: RoundTrail) -> dict[int, Answer]:
        """Takes no more answers to a round, and returns those that count.

        The closing is written down: a receipt signed after a restart, for a round already on its way to the chain,
        would cost the bond.
        """
        with self._lock:
            if round.number > self._closed:
                self._folder.close_round(round.number)
                self._closed = round.number
        return self.answers(round)

    def discard_unused(self, round: RoundTrail) -> None:
        """Removes the answers that a finalised round passed over for another commitment.

        They are kept until then, since a reorganisation could drop that commitment, and their receipts would stand.
        """
        for node in round.nodes(Part.MISSING):
            self._store.remove(update_file(round.number, node))

    def _load(self, round: RoundTrail) -> dict[int, Answer]:
        if round.number != self._round:
            names = set(self._store.names(round_file(round.number, "")))
            stored = [node for node in round.selected if update_file(round.number, node) in names]
            self._answers = {it: self._archive.light(self._archive.signed_answer(round.number, it)) for it in stored}
            self._round = round.number
        return self._answers
