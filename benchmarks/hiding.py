"""One round of pairwise masking beside Flower's SecAgg+, and one homomorphic sum, on the same float updates.

    python benchmarks/hiding.py

All parties run in one process, one after the other, on the full graph. Ours also signs, commits and writes to disk.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from peers import as_peer, spread, timed

NODES, SIZE = 20, 1_200_000
UPDATES = np.random.default_rng(0).standard_normal((NODES, SIZE), np.float32) * 1e-3


def error(mean):
    expected = UPDATES.mean(0, dtype=np.float64)
    return float(np.linalg.norm(mean - expected) / np.linalg.norm(expected))


def flower():
    from flwr.app import ConfigRecord, Context, Message, RecordDict
    from flwr.client.mod import secaggplus_mod
    from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters
    from flwr.compat.common import recorddict_compat as compat
    from flwr.server import LegacyContext
    from flwr.server.workflow import SecAggPlusWorkflow
    from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    nodes = {node: Context(1, node, {}, RecordDict(), {}) for node in range(10, 10 + NODES)}

    def fit(message, context):
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([UPDATES[context.node_id - 10]]), 1, {})
        return Message(compat.fitres_to_recorddict(result, False), reply_to=message)

    def deliver(message):
        # Nodes share one record, which the mod changes.
        configs = {name: ConfigRecord(dict(record)) for name, record in message.content.config_records.items()}
        message.content = RecordDict(dict(message.content) | configs)
        return secaggplus_mod(message, nodes[message.metadata.dst_node_id], fit)

    start = ndarrays_to_parameters([np.zeros(1, np.float32)])
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}))
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    context.state[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(start, True)
    context.strategy.configure_fit = lambda *_: [(SimpleNamespace(node_id=it), FitIns(start, {})) for it in nodes]
    grid = SimpleNamespace(send_and_receive=lambda messages, timeout: list(map(deliver, messages)))
    SecAggPlusWorkflow(NODES, NODES - NODES // 3, max_weight=1)(grid, context)
    return context.state[MAIN_PARAMS_RECORD].to_numpy_ndarrays()[0]


def ours(mode):
    """The mean, and the bytes of one upload."""
    from eth_account import Account

    from fedledger.crypto.eip712 import Domain
    from fedledger.protocol.layout import Layout, Tensor
    from fedledger.protocol.model_file import unpack
    from fedledger.protocol.submission import Slot, Submission
    from fedledger.protocol.update import Update
    from fedledger.secure_aggregation import homomorphic, masking_server
    from fedledger.secure_aggregation.fixed_point import FixedPointEncoder
    from fedledger.secure_aggregation.graph import SecAggGraph
    from fedledger.secure_aggregation.masking_client import SecAggClient
    from fedledger.storage.write_ahead_log import WriteAheadLog

    layout = Layout(tensors=(Tensor(name="w", shape=(SIZE,), dtype="float32", role="parameter"),))
    grid, keys = (
        FixedPointEncoder.after(layout, {"w": UPDATES[0]}, {"w": UPDATES[0]}, NODES),
        [Account.create() for _ in range(NODES)],
    )
    graph = SecAggGraph(Domain(1, keys[0].address), 1, {node: key.address for node, key in enumerate(keys)}, b"", NODES)

    def uploads(hide):
        hidden = {}
        for node, key in enumerate(keys):
            slot, payload = (
                Slot(graph.domain, 1, node),
                hide(node, grid.encode(Update.quantise(layout, UPDATES[node]))),
            )
            sent = Submission.sign(layout, slot, payload, key).encode()
            hidden[node] = Submission.decode(layout, slot, sent, key.address, hiding=True).hidden
        return hidden, len(sent)

    if mode == "homomorphic":
        key = unpack(homomorphic.new_key())
        holder, bindings = keys[0].address, {node: Slot(graph.domain, 1, node).binding for node in range(NODES)}
        hidden, size = uploads(lambda node, values: homomorphic.encrypt(key["public"], holder, bindings[node], values))
        label = homomorphic.label_of(holder, homomorphic.name_of(key["public"]))
        return grid.total(*homomorphic.open_sum(key["secret"], label, hidden, bindings, SIZE)).mean.floats(), size
    with tempfile.TemporaryDirectory() as folder:
        maskers = [
            SecAggClient(graph, WriteAheadLog(Path(folder, str(node))), key, node) for node, key in enumerate(keys)
        ]

        def exchange(stage, questions):
            return {node: maskers[node].respond(stage, question) for node, question in questions.items()}

        setup = masking_server.set_up(graph, exchange)
        hidden, size = uploads(lambda node, values: maskers[node].hide(values))
        transcript = masking_server.recover(graph, setup, hidden, SIZE, exchange)
        return grid.total(*transcript.unmask(graph, hidden, SIZE)).mean.floats(), size


def main():
    theirs, their_error = json.loads(as_peer(__file__))
    print(f"Flower SecAgg+: {spread(theirs)} s, relative error {their_error:.1e}")
    for mode, repeats in (("masking", 3), ("homomorphic", 1)):
        (mean, size), seconds = timed(lambda mode=mode: ours(mode), repeats)
        ratio = statistics.median(theirs) / statistics.median(seconds)
        print(f"{mode}: {spread(seconds)} s, {ratio:.1f} times as fast, relative error {error(mean):.1e}, {size} bytes")


if __name__ == "__main__":
    if "--as-peer" in sys.argv:
        found, times = timed(flower, 3)
        print(json.dumps([times, error(found)]))
    else:
        main()
