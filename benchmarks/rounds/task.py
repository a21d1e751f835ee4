"""Our side. `model` is given no node, so the environment names the workload."""

import os

import workloads
from torch.utils.data import TensorDataset

workload = workloads.WORKLOADS[os.environ["WORKLOAD"]]


def model():
    return workloads.network(workload.network)


def dataset(node):
    return TensorDataset(*workloads.share(workload, node.index))


if workload.learns:

    def validation_dataset():
        return TensorDataset(*workloads.examples("t10k", slice(500)))
