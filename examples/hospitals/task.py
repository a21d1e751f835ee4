"""Heart disease at four hospitals, each with its own CSV file."""

import csv
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

DATA = Path(__file__).with_name("data")
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
FEATURES = ("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak")
# Round figures for adults, and the middle of each coded scale. They come from no site's records.
TYPICAL = (55, 0.5, 2.5, 130, 230, 0.5, 1, 140, 0.5, 1)
SPREAD = (10, 0.5, 1, 20, 50, 0.5, 1, 25, 0.5, 1)
MISSING = ("", "?", "na", "n/a", "#n/a", "nan")


def read(path: Path) -> TensorDataset:
    """Reads a hospital's patients from a CSV file.

    Cells may be separated by commas, or by semicolons or tabs, and then may have decimal commas.
    """
    lines = path.read_text("utf-8-sig", "replace").splitlines() or [""]
    first_row = 2
    if len(lines) > 1 and lines[0].lower().startswith("sep="):
        del lines[0]
        first_row += 1
    delimiter = max(",;\t", key=lines[0].count)
    header, *rows = csv.reader(lines, delimiter=delimiter)
    names, table = [name.strip().lower() for name in header], []
    unclear = [name for name in (*FEATURES, "target") if names.count(name) != 1]
    if unclear:
        remedy = "remove any lines above the names, and save it as CSV in UTF-8"
        raise ValueError(f"{path} needs one column named {unclear[0]} in its first line, {lines[0][:60]!r}; {remedy}")
    for line, row in enumerate(rows, first_row):
        if not "".join(row).strip():
            continue
        if len(row) != len(names):
            raise ValueError(
                f"{path}, line {line}: {len(row)} cells, parted by {delimiter!r}, for {len(names)} columns"
            )
        table.append([number(row[names.index(name)], f"{path}, line {line}, {name}") for name in (*FEATURES, "target")])
        if math.isnan(table[-1][-1]):
            raise ValueError(f"{path}, line {line}: target is missing")
    values = torch.tensor(table).view(-1, len(FEATURES) + 1)
    # These files write an unmeasured cholesterol as 0.
    values[values[:, FEATURES.index("chol")] == 0, FEATURES.index("chol")] = math.nan
    return TensorDataset(values[:, :-1], (values[:, -1] > 0).long())


def number(cell: str, where: str) -> float:
    """Parses one cell. A missing value becomes NaN."""
    if cell.strip().lower() in MISSING:
        return math.nan
    try:
        value = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise ValueError(f"{where}: {cell!r} is no number") from None
    if not math.isfinite(value):
        raise ValueError(f"{where}: {cell!r} is no number")
    return value


class Net(nn.Module):
    """A perceptron on standardised features.

    The federation fills the two buffers, so that every site scales its features alike. Under privacy or hiding it may
    not, and they keep the public figures.
    """

    feature_mean: Tensor
    feature_variance: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("feature_mean", torch.tensor(TYPICAL))
        self.register_buffer("feature_variance", torch.tensor(SPREAD).square())
        self.layers = nn.Sequential(
            nn.Linear(len(FEATURES), 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """Scores the two classes. A missing value counts as the mean."""
        scaled = (inputs - self.feature_mean) / (self.feature_variance + 0.01).sqrt()
        scores: Tensor = self.layers(scaled.nan_to_num())
        return scores


def model() -> nn.Module:
    """The model that the hospitals train together."""
    return Net()


def part(path: Path, *places: int) -> Subset[Any]:
    """Takes, of every ten patients in a file, those at these places."""
    patients = read(path)
    return Subset(patients, [row for row in range(len(patients)) if row % 10 in places])


def dataset(node: Any) -> Subset[Any]:
    """Seven in ten of this hospital's patients, for training."""
    return part(node.data, *range(3, 10))


def holdout(node: Any) -> Subset[Any]:
    """Two in ten of this hospital's patients, on whom it measures models."""
    return part(node.data, 1, 2)


def shared(name: str, *places: int) -> Dataset[Any]:
    """Reads the file of this name in `data/`. Without one, takes the patients at these places from every hospital."""
    if (DATA / name).is_file():
        return read(DATA / name)
    return ConcatDataset([part(DATA / f"{hospital}.csv", *places) for hospital in HOSPITALS])


def validation_dataset() -> Dataset[Any]:
    """A small clean set for the screens: `validation.csv`, or one in ten of all patients."""
    return shared("validation.csv", 0)


def test_dataset() -> Dataset[Any]:
    """A set for the reported metrics: `test.csv`, or every hospital's held-out patients."""
    return shared("test.csv", 1, 2)
