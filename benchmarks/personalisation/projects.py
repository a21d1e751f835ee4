"""Writes the federations that `run.py` measures, from Fashion-MNIST at half size."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from fedledger.lab.datasets.sources import load
from fedledger.lab.datasets.splits import Dirichlet

# How each site's device shows an image. Classes are equally common everywhere.
DEVICES = (
    lambda images, _: images,
    lambda images, _: 0.5 + 0.4 * images,
    lambda images, _: 1.5 * images**3,
    lambda images, random: images + 0.15 * random.randn(*images.shape),
    lambda images, _: 0.8 * np.roll(images, 1, -1) + np.linspace(0, 0.6, 14),
)


def shuffled(fashion, random, count):
    train, _ = load("fashion-mnist", fashion)
    rows = random.permutation(len(train.labels))[:count]
    return train.pixels[rows].reshape(count, 1, 14, 2, 14, 2).mean((3, 5)) / 255, train.labels[rows]


def write(folder, name, images, labels):
    arrays = {"images": np.ascontiguousarray(images, np.float32), "labels": np.ascontiguousarray(labels)}
    save_file(arrays, folder / f"{name}.safetensors")


def start(folder, network):
    folder.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("task.py"), folder)
    (folder / "network.txt").write_text(network)


def shifted_features(folder, fashion, seed, network="normalised"):
    """Five sites with 600 training images and 1,000 held out, each seen through its own device."""
    start(folder, network)
    random = np.random.RandomState(seed)
    images, labels = shuffled(fashion, random, 5 * 1900)
    images = np.stack([device(part, random) for device, part in zip(DEVICES, np.split(images, 5), strict=True)])
    labels = labels.reshape(5, -1)
    for site in range(5):
        write(folder, f"train-{site}", images[site, :600], labels[site, :600])
        write(folder, f"holdout-{site}", images[site, 600:1600], labels[site, 600:1600])
    for name, rows in (("validation", slice(1600, 1700)), ("test", slice(1700, None))):
        write(folder, name, np.concatenate(images[:, rows]), np.concatenate(labels[:, rows]))
    return f'task = "task.py"\nnodes = 5\nseed = {seed}\n'


def skewed_labels(folder, fashion, seed, network="plain", sites=8):
    """4,000 training images, shared out by Dirichlet 0.1, and 3,000 to test on."""
    start(folder, network)
    random = np.random.RandomState(seed)
    images, labels = shuffled(fashion, random, 7500)
    for site, rows in enumerate(Dirichlet(alpha=0.1).shares(labels[:4000], sites, random)):
        write(folder, f"train-{site}", images[rows], labels[rows])
        write(folder, f"holdout-{site}", images[:0], labels[:0])
    write(folder, "validation", images[4000:4500], labels[4000:4500])
    write(folder, "test", images[4500:], labels[4500:])
    return f'task = "task.py"\nnodes = {sites}\nseed = {seed}\n'
