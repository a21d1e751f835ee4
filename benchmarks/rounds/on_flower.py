"""Flower's simulation on Ray, one client a core, written as its PyTorch tutorial is."""

import os
import time

import workloads
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch.utils.data import DataLoader, TensorDataset

workload, new_model = workloads.asked()
client, server = ClientApp(), ServerApp()


@client.train()
def train(message, context):
    model, dataset = new_model(), TensorDataset(*workloads.share(workload, context.node_config["partition-id"]))
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    workloads.train(model, workload, DataLoader(dataset, workload.batch_size, shuffle=True))
    reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(dataset)})}
    return Message(RecordDict(reply), reply_to=message)


@server.main()
def main(grid, context):
    model, ends = new_model(), []
    share = workload.per_round / workload.nodes
    strategy = FedAvg(share, 0.0, min_train_nodes=workload.per_round, min_available_nodes=workload.nodes)
    result = strategy.start(
        grid, ArrayRecord(model.state_dict()), workload.compared_at, evaluate_fn=lambda *_: ends.append(time.time())
    )
    model.load_state_dict(result.arrays.to_torch_state_dict())
    workloads.report(workload, ends[1:], model, upload=sum(len(array.data) for array in result.arrays.values()))


if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    resources = {"num_cpus": 1, "num_gpus": (workloads.DEVICE == "cuda") / cores}
    ray = {"num_cpus": cores, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    run_simulation(server, client, workload.nodes, backend_config={"client_resources": resources, "init_args": ray})
