"""Where the built-in data sets come from: scikit-learn, a folder that the user names, or torchvision."""

import gzip
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from fedledger.errors import BadInput
from fedledger.protocol.layout import Array

Name = Literal["digits", "mnist", "fashion-mnist", "cifar-10", "cifar-100"]

_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar-10": "CIFAR10", "cifar-100": "CIFAR100"}
_DIGITS_TO_TEST = 300


class Images(NamedTuple):
    """Labelled images. `pixels` holds bytes, shaped (examples, channels, height, width)."""

    pixels: Array
    labels: Array


@lru_cache(maxsize=1)
def load(name: Name, folder: Path | None) -> tuple[Images, Images]:
    """Returns a data set's training images and test images."""
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        order = np.random.RandomState(0).permutation(len(digits.target))
        pixels, labels = (digits.images[order, None] * 255 / 16).round().astype(np.uint8), digits.target[order]
        train, test = slice(_DIGITS_TO_TEST, None), slice(_DIGITS_TO_TEST)
        return Images(pixels[train], labels[train]), Images(pixels[test], labels[test])
    read = _reader(name, folder)
    return read(True), read(False)


def _reader(name: Name, folder: Path | None) -> Callable[[bool], Images]:
    if folder and (folder / "train-images-idx3-ubyte.gz").is_file():
        return lambda train: _idx(folder, "train" if train else "t10k")
    try:
        from torchvision import datasets
    except ModuleNotFoundError:
        raise BadInput(f"data: {name} is read by torchvision; run pip install '.[vision]' in the checkout") from None

    if folder and (folder / "train").is_dir():
        return lambda train: _images(*zip(*datasets.ImageFolder(folder / ("train" if train else "test")), strict=True))

    def through_torchvision(train: bool) -> Images:
        root = folder or Path.home() / ".cache" / "fedledger"
        try:
            found = getattr(datasets, _TORCHVISION[name])(root, train, download=folder is None)
        except (OSError, RuntimeError) as error:
            raise BadInput(
                f"data_folder: cannot get {name} in {root} ({str(error).splitlines()[0]}); name a folder with its four "
                "IDX .gz files, with train and test folders of one folder a class, or with torchvision's download"
            ) from None
        return _images(found.data, found.targets)

    return through_torchvision


def _idx(folder: Path, part: str) -> Images:
    pixels, labels = (
        gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()) for kind in ("images-idx3", "labels-idx1")
    )
    return _images(
        np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)
    )


def _images(pictures: object, labels: object) -> Images:
    pixels = np.asarray(pictures, np.uint8)
    return Images(pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2), np.asarray(labels, np.int64))
