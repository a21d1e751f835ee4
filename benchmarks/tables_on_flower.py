"""Flower's federated XGBoost by bagging, on the task of `tables.py`, which runs this in the peers' environment.

Each of three sites adds one tree of its own rows a round, so the trees are not those of the pooled table.
"""

import json
import os
import sys
import time

import numpy as np
import psutil
import xgboost
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedXgbBagging
from flwr.simulation import run_simulation

ROUNDS = 17
FOLDER, SETTINGS = sys.argv[1], json.loads(sys.argv[2])
client, server = ClientApp(), ServerApp()


def rows_of(name):
    table = np.load(f"{FOLDER}/{name}.npy")
    return xgboost.DMatrix(table[:, :-1], table[:, -1])


def booster_in(arrays):
    saved = arrays["0"].numpy().tobytes()
    return xgboost.Booster(SETTINGS, model_file=bytearray(saved)) if saved else None


@client.train()
def train(message, context):
    rows = rows_of(context.node_config["partition-id"])
    tree = xgboost.train(SETTINGS, rows, 1, xgb_model=booster_in(message.content["arrays"]))
    saved = tree[tree.num_boosted_rounds() - 1 :].save_raw("json")
    reply = {"arrays": ArrayRecord([np.frombuffer(saved, np.uint8)]), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(reply), reply_to=message)


@server.main()
def main(grid, context):
    clocks = []

    def note(*_):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        clocks.append([time.perf_counter(), sum(sum(process.cpu_times()[:2]) for process in processes)])

    strategy = FedXgbBagging(fraction_evaluate=0.0, min_train_nodes=3, min_available_nodes=3)
    strategy.start(grid, ArrayRecord([np.zeros(0, np.uint8)]), ROUNDS, evaluate_fn=note)
    print(json.dumps(((np.array(clocks[-1]) - clocks[1]) / (ROUNDS - 1)).tolist()))


if __name__ == "__main__":
    ray = {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    run_simulation(server, client, 3, backend_config={"client_resources": {"num_cpus": 1}, "init_args": ray})
