"""No framework: a process a core trains its share of a round, and the parent takes the mean."""

import multiprocessing
import os
import time
from functools import cache

import torch
import workloads

workload, new_model = workloads.asked()
share, own_model = cache(workloads.share), cache(new_model)


def train(weights, nodes):
    torch.set_num_threads(1)
    model, total = own_model(), dict.fromkeys(weights, 0)
    for node in nodes:
        model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        images, labels = share(workload, node)
        order = torch.randperm(len(labels)).split(workload.batch_size)
        workloads.train(model, workload, ((images[rows], labels[rows]) for rows in order))
        total = {name: total[name] + tensor for name, tensor in model.state_dict().items()}
    return {name: tensor.cpu().numpy() for name, tensor in total.items()}


if __name__ == "__main__":
    model, ends, cores = new_model(), [], min(workload.per_round, len(os.sched_getaffinity(0)))
    weights = {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        for round in range(workload.compared_at):
            nodes = [(round * workload.per_round + it) % workload.nodes for it in range(workload.per_round)]
            sums = pool.starmap(train, [(weights, nodes[seat::cores]) for seat in range(cores)])
            weights = {name: sum(it[name] for it in sums) / len(nodes) for name in weights}
            ends.append(time.time())
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    workloads.report(ends, model)
