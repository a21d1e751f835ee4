"""UCI's Default of Credit Card Clients, from `benchmarks/data/credit-default.csv`. Every fifth row is a test row.

The file has a header, an ID, 23 features and the label. The columns' means and deviations are taken to be public.
"""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

table = np.loadtxt(Path(__file__).parents[1] / "data" / "credit-default.csv", delimiter=",", skiprows=1)
features, labels = torch.tensor(table[:, 1:-1]).float(), torch.tensor(table[:, -1]).long()
features = (features - features.mean(0)) / features.std(0)
tested = torch.arange(len(labels)) % 5 == 0


def model():
    return torch.nn.Linear(23, 2)


def dataset(node):
    own = slice(node.index, None, node.count)
    return TensorDataset(features[~tested][own], labels[~tested][own])


def test_dataset():
    return TensorDataset(features[tested], labels[tested])
