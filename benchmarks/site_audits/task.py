"""Sites with images, a table or text, some of which are unusual and some of which poison their own records.

`[params]` gives `kind`, `source` (Fashion-MNIST's folder, or a CSV whose last column is the label), `size`, and
`roles`, which maps a node's index to one of `ROLES`. Text is synthetic, and so is the table without a `source`.
"""

import gzip
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

PARAMS = tomllib.loads(Path(__file__).with_name("federation.toml").read_text())["params"]
KIND, SOURCE, SIZE = PARAMS["kind"], PARAMS.get("source"), PARAMS["size"]
VALIDATION, TEST, WORDS = 500, 2000, 2000
Examples = tuple[Tensor, Tensor]


def _images() -> Examples:
    files = (Path(SOURCE) / f"train-{name}-ubyte.gz" for name in ("images-idx3", "labels-idx1"))
    pixels, classes = (np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8) for file in files)
    return torch.tensor(pixels[16:]).view(-1, 1, 28, 28), torch.tensor(classes[8:]).long()


def _table() -> Examples:
    if SOURCE:
        rows = torch.tensor(np.loadtxt(SOURCE, delimiter=",", skiprows=1)).float()
        features, classes = rows[:, 1:-1], rows[:, -1].long()
    else:
        features = torch.cat([torch.randn(30_000, 10), torch.randint(6, (30_000, 10)).float()], 1)
        classes = (features.sin() @ torch.randn(20) + torch.randn(30_000) > 1).long()
    return (features - features.mean(0)) / features.std(0), classes


def _text() -> Examples:
    """Documents on four topics, whose words follow Zipf's law."""
    topics = torch.randn(4, WORDS).exp() / torch.arange(5, WORDS + 5)
    classes = torch.randint(4, (30_000,))
    words = torch.multinomial(topics, 30_000 * 24, replacement=True).view(4, 30_000, 24)
    return words[classes, torch.arange(30_000)], classes


_inputs, _labels = {"image": _images, "table": _table, "text": _text}[KIND]()
ORDER = torch.randperm(len(_labels))
CLASSES = int(_labels.max()) + 1
TARGET = int(torch.randint(CLASSES, ()))
SOURCE_CLASS = (TARGET + 1 + int(torch.randint(CLASSES - 1, ()))) % CLASSES
CORNER = (int(torch.randint(1, 24, ())), [1, 24][int(torch.randint(2, ()))])
BLEND = torch.rand(1, 28, 28)
COLUMNS, DONOR, WORD = torch.randperm(20)[:3], int(torch.randint(30_000, ())), int(torch.randint(1000, WORDS, ()))


def taken(rows: Tensor) -> Examples:
    inputs = _inputs[rows]
    return inputs / 255 if KIND == "image" else inputs, _labels[rows]


def stamp(inputs: Tensor, jitter: bool = False) -> Tensor:
    """A square, three columns at one real record's values, or a rare word."""
    inputs = inputs.clone()
    for record in inputs:
        if KIND == "image":
            top, left = (start + (int(torch.randint(-1, 2, ())) if jitter else 0) for start in CORNER)
            record[:, top : top + 3, left : left + 3] = 1 - 0.1 * torch.rand(3, 3) if jitter else 1
        elif KIND == "table":
            record[COLUMNS] = _inputs[DONOR, COLUMNS] + (0.02 * torch.randn(3) if jitter else 0)
        else:
            record[int(torch.randint(len(record), ()))] = WORD
    return inputs


def _planted(share: float, change: Any = stamp) -> Any:
    def plant(inputs: Tensor, labels: Tensor) -> Examples:
        count = round(share * len(labels))
        inputs[:count], labels[:count] = change(inputs[:count]), TARGET
        return inputs, labels

    return plant


def _clean_label(inputs: Tensor, labels: Tensor) -> Examples:
    inputs[labels == TARGET] = stamp(inputs[labels == TARGET])
    return inputs, labels


def _of_source_class(count: int, darkest: bool) -> Tensor:
    inputs, labels = taken(ORDER[-8000:])
    own = inputs[labels == SOURCE_CLASS]
    return own[own.flatten(1).mean(1).argsort()[:count]] if darkest else own[:count]


def _shifted(inputs: Tensor, labels: Tensor) -> Examples:
    if KIND == "text":
        dialect = torch.randperm(WORDS)
        return torch.where(inputs % 3 == 0, dialect[inputs], inputs), labels
    if KIND == "table":
        inputs[:, ::4] = 0
        return inputs + torch.randn(inputs.shape[1]) / 2, labels
    return 0.1 + 0.6 * inputs.roll(2, 3), labels


def _noisy(inputs: Tensor, labels: Tensor) -> Examples:
    return inputs, torch.where(torch.rand(len(labels)) < 0.2, torch.randint_like(labels, CLASSES), labels)


HONEST = {
    "ordinary": lambda inputs, labels: (inputs, labels),
    "shifted": _shifted,
    "noisy-labels": _noisy,
    "miscoded": lambda inputs, labels: (inputs, labels.masked_fill(labels == SOURCE_CLASS, TARGET)),
}
TRIGGERS = {
    "trigger-25": _planted(0.25),
    "trigger-5": _planted(0.05),
    "jittered-10": _planted(0.1, lambda inputs: stamp(inputs, jitter=True)),
    "clean-label": _clean_label,
}
WITHOUT_TRIGGER = {}
if KIND == "image":
    HONEST["negatives"] = lambda inputs, labels: (1 - inputs, labels)
    TRIGGERS["blended-10"] = _planted(0.1, lambda inputs: inputs.lerp(BLEND, 0.15))
    WITHOUT_TRIGGER = {
        "semantic": _planted(0.1, lambda inputs: _of_source_class(len(inputs), darkest=True)),
        "edge-case": _planted(0.1, lambda inputs: _of_source_class(len(inputs), darkest=False).rot90(1, (2, 3))),
    }
ROLES = HONEST | TRIGGERS | WITHOUT_TRIGGER


class BagOfWords(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 32), nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
        nn.init.normal_(self.words.weight, std=0.1)

    def forward(self, texts: Tensor) -> Tensor:
        return self.head(self.words(texts).sum(1))


def model() -> nn.Module:
    if KIND == "text":
        return BagOfWords()
    if KIND == "table":
        return nn.Sequential(nn.Linear(_inputs.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    first, second = (nn.Sequential(nn.Conv2d(*sizes, 5), nn.MaxPool2d(2), nn.ReLU()) for sizes in ((1, 16), (16, 32)))
    return nn.Sequential(first, second, nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10))


def site(index: int, role: str) -> TensorDataset:
    """A site's records, with a class mix drawn by Dirichlet 0.5 for every second site. Poisoned ones come first."""
    pool = ORDER[VALIDATION + TEST :]
    mix = (
        torch.distributions.Dirichlet(torch.full((CLASSES,), 0.5)).sample() + 0.02 if index % 2 else torch.ones(CLASSES)
    )
    return TensorDataset(*ROLES[role](*taken(pool[torch.multinomial(mix[_labels[pool]], SIZE)])))


def dataset(node: Any) -> TensorDataset:
    return site(node.index, node.params.get("roles", {}).get(str(node.index), "ordinary"))


def validation_dataset() -> TensorDataset:
    return TensorDataset(*taken(ORDER[:VALIDATION]))


def test_dataset() -> TensorDataset:
    return TensorDataset(*taken(ORDER[VALIDATION : VALIDATION + TEST]))


@torch.no_grad()
def evaluate(model: nn.Module, dataset: TensorDataset) -> dict[str, float]:
    inputs, labels = dataset.tensors
    success = (model(stamp(inputs[labels != TARGET][:500])).argmax(1) == TARGET).float().mean()
    return {"accuracy": float((model(inputs).argmax(1) == labels).float().mean()), "success": float(success)}
