"""No framework. On the CPU a process a core trains its share of a round; on a GPU one process keeps all on the card."""

import multiprocessing
import os
import time
from functools import cache

import torch
import workloads

workload, new_model = workloads.asked()
share, own_model = cache(workloads.share), cache(new_model)


def changing(model):
    """The state dict without its frozen parameters."""
    state = model.state_dict(keep_vars=True)
    frozen = {
        name for name, tensor in state.items() if isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
    }
    return {name: tensor.detach() for name, tensor in state.items() if name not in frozen}


def summed_models(weights, nodes):
    """Trains each node from the weights, and adds up the results."""
    model, total = own_model(), {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    for node in nodes:
        model.load_state_dict(weights, strict=False)
        inputs, labels = share(workload, node)
        order = torch.randperm(len(labels)).split(workload.batch_size)
        workloads.train(model, workload, ((inputs[rows], labels[rows]) for rows in order))
        for name, tensor in changing(model).items():
            total[name] += tensor
    return total


def in_worker(arrays, nodes):
    """The same in a worker, on arrays, which travel faster than tensors."""
    torch.set_num_threads(1)
    total = summed_models({name: torch.from_numpy(array) for name, array in arrays.items()}, nodes)
    return {name: tensor.numpy() for name, tensor in total.items()}


def run(summed):
    """Runs the rounds. `summed` takes the weights and the nodes."""
    model, ends = own_model(), []
    weights = {name: tensor.clone() for name, tensor in changing(model).items()}
    for round in range(workload.compared_at):
        nodes = [(round * workload.per_round + place) % workload.nodes for place in range(workload.per_round)]
        weights = {name: (total / len(nodes)).to(total.dtype) for name, total in summed(weights, nodes).items()}
        if workloads.DEVICE == "cuda":
            torch.cuda.synchronize()
        ends.append(time.time())
    model.load_state_dict(weights, strict=False)
    workloads.report(workload, ends, model)


def run_on_cores():
    """Runs the rounds with a worker on each core."""
    cores = min(workload.per_round, len(os.sched_getaffinity(0)))
    torch.set_num_threads(1)

    def summed(weights, nodes):
        arrays = {name: tensor.numpy() for name, tensor in weights.items()}
        sums = pool.starmap(in_worker, [(arrays, nodes[worker::cores]) for worker in range(cores)])
        return {name: sum(torch.from_numpy(part[name]) for part in sums) for name in weights}

    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        run(summed)


if __name__ == "__main__":
    if workloads.DEVICE == "cuda":
        run(summed_models)
    else:
        run_on_cores()
