"""A worker process: it hosts any number of nodes, one turn at a time, until its parent goes."""

import os
from multiprocessing.connection import Connection as Pipe

from fedledger.algorithms.factory import load_project
from fedledger.config.schema import Config
from fedledger.contracts.connection import Connection
from fedledger.contracts.federation import Federation
from fedledger.contracts.ledger import Ledger
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import Failure
from fedledger.node.outbox import Outbox
from fedledger.node.participant import Participant
from fedledger.simulation.abstention_log import Reply
from fedledger.simulation.backends.process_pool import TrainTask, WorkerInit, cards_for
from fedledger.simulation.keyring import Keyring, account
from fedledger.storage.run_directory import RunDirectory


def _work(pipe: Pipe, config: Config) -> None:
    on_gpu = cards_for(config) > 0
    if on_gpu:
        # Loading the task takes memory on the card, and the pool may find that it has none for this worker.
        pipe.poll(None)
    task = load_project(config)
    worker_init = WorkerInit.decode(pipe.recv_bytes())
    folder = RunDirectory(worker_init.folder)
    ledger = Ledger(Federation(Connection.to(worker_init.url), folder.deployment().address))
    verified_store, keys = VerifiedStore(ledger, folder.store), Keyring.of(folder).nodes
    participant = Participant(task, verified_store, Outbox.of(folder.private, verified_store))
    pipe.send_bytes(Reply().encode())
    while True:
        asked = TrainTask.decode(pipe.recv_bytes())
        if asked.round > len(ledger.rounds):
            ledger.refresh()
        # The submission is in the outbox by now, where the parent reads it.
        key, data = account(keys[asked.node]), config.data_of(asked.node)
        abstain_reason = participant.submission(key, asked.node, data, asked.round).abstain_reason
        reply = Reply.of(abstain_reason)
        if on_gpu and not abstain_reason:
            from fedledger.training.devices import workers_that_fit

            reply = Reply(workers_fit=workers_that_fit())
        pipe.send_bytes(reply.encode())


def main(pipe: Pipe, config: str, index: str) -> None:
    """Trains the nodes that the pipe asks for, and reports an error that keeps it from going on."""
    os.environ["FEDLEDGER_WORKER"] = index
    try:
        _work(pipe, Config.load(config))
    except (Failure, OSError) as error:
        pipe.send_bytes(Reply.of(error, fatal=True).encode())
