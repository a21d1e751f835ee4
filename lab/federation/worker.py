"""A worker process: it hosts any number of nodes, one turn at a time, until its parent goes."""

import os
from multiprocessing.connection import Connection as Pipe

from fedledger.config import Config
from fedledger.contracts.archive import Archive
from fedledger.contracts.connection import Connection
from fedledger.contracts.federation import Federation
from fedledger.contracts.trail import Trail
from fedledger.errors import Failure
from fedledger.folder import Folder
from fedledger.lab.federation.excuses import Reply
from fedledger.lab.federation.keyring import Keyring, account
from fedledger.lab.federation.workers import Briefing, Order
from fedledger.learning.task import Task
from fedledger.node.outbox import Outbox
from fedledger.node.participant import Participant


def _work(pipe: Pipe, config: Config) -> None:
    task = Task(config)
    briefing = Briefing.decode(pipe.recv_bytes())
    folder = Folder(briefing.folder)
    trail = Trail(Federation(Connection.to(briefing.url), folder.deployment().address))
    archive, keys = Archive(trail, folder.store), Keyring.of(folder).nodes
    participant = Participant(task, archive, Outbox.of(folder.private, archive))
    pipe.send_bytes(Reply().encode())
    while True:
        order = Order.decode(pipe.recv_bytes())
        if order.round > len(trail.rounds):
            trail.refresh()
        turn = participant.answer(account(keys[order.node]), order.node, config.data_of(order.node), order.round)
        pipe.send_bytes(Reply.of(turn.excuse).encode())
        pipe.send_bytes(turn.answer.encode())


def main(pipe: Pipe, config: str, seat: str) -> None:
    os.environ["FEDLEDGER_WORKER"] = seat
    try:
        _work(pipe, Config.load(config))
    except (Failure, OSError) as error:
        pipe.send_bytes(Reply.of(error, fatal=True).encode())
