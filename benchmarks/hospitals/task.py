"""UCI Heart Disease (Janosi, Steinbrunn, Pfisterer and Detrano 1988), one node a hospital.

Every fifth patient of the four hospitals is held out, for validation and for the test in turn.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

FOLDER = Path(__file__).parents[1] / "data" / "heart"


def read(path):
    """The ten columns that all hospitals measured. An unmeasured cholesterol is written as 0."""
    table = np.genfromtxt(path, delimiter=",", skip_header=1, encoding="utf-8-sig")
    table[table[:, 4] == 0, 4] = np.nan
    return table[:, :10], table[:, -1] > 0


pooled = [read(FOLDER / f"{name}.csv") for name in ("cleveland", "hungarian", "switzerland", "va")]
held = [np.concatenate([part[::5] for part in parts]) for parts in zip(*pooled, strict=True)]
centre, scale = np.nanmean(held[0][::2], 0), np.nanstd(held[0][::2], 0)


def examples(inputs, ill):
    return TensorDataset(torch.tensor((inputs - centre) / scale).float().nan_to_num(), torch.tensor(ill).long())


def model():
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))


def dataset(node):
    return examples(*(np.delete(part, slice(None, None, 5), 0) for part in read(node.data)))


def validation_dataset():
    return examples(*(part[::2] for part in held))


def test_dataset():
    return examples(*(part[1::2] for part in held))
