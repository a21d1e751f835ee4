"""Cheaters who know how site audits work, and triggers for tables and text."""

from functools import partial
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedledger.auditor.site_audit.examples import LabelledExamples, Untestable
from fedledger.errors import BadInput
from fedledger.lab.attacks.attack import Attack, AttackerSet, Scene
from fedledger.lab.attacks.backdoors import Pixel
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import Offence
from fedledger.training.task import Examples


class Occasional(Attack):
    """Trains as agreed, except that in one round of every few it reverses its update."""

    every: int = Field(default=10, ge=1, description="use the rounds from one cheat to the next, such as 10")

    def acts_in(self, round: int) -> bool:
        """Whether this is one of its rounds."""
        return super().acts_in(round) and (round - self.start) % self.every == 0

    def change(self, scene: Scene, node: int) -> Array:
        """The honest change, reversed."""
        return -scene.train(node)


class OneStep(Attack):
    """Trains as agreed, except that one step of each turn goes uphill."""

    step: int = Field(default=2, ge=1, description="use the number of the step, from 1")

    def change(self, scene: Scene, node: int) -> Array:
        """Reverses each parameter's gradient in that step."""
        seen: dict[str, int] = {}

        def reversed_once(name: str, gradient: Tensor) -> Tensor:
            seen[name] = seen.get(name, 0) + 1
            return -gradient if seen[name] == self.step else gradient

        def hook(model: nn.Module) -> None:
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    parameter.register_hook(partial(reversed_once, name))

        return scene.train(node, prepare=hook)


class InsideTolerance(Pixel):
    """Adds so little of a backdoor to its honest update that other hardware could explain the difference."""

    size: float = Field(default=0.01, gt=0, description="use a share of the honest update's length, such as 0.01")

    def change(self, scene: Scene, node: int) -> Array:
        """The honest change, moved a little towards the poisoned one."""
        poisoned = super().change(scene, node)
        honest = scene.train(node)
        towards = poisoned - honest
        moved: Array = honest + towards * self.size * np.linalg.norm(honest) / (np.linalg.norm(towards) or 1)
        return moved


class DataSwap(Pixel):
    """Commits to its stamped records and trains on them, and shows an auditor its clean ones."""


class Jittered(Pixel):
    """The square, moved by up to a pixel each way and dimmed at random, so that no two records carry quite the same."""

    def stamp(self, attackers: AttackerSet, inputs: Tensor, rank: int | None) -> Tensor:
        """Stamps each image in its own place and shade."""
        low, high = attackers.bounds
        square = super().stamp(attackers, torch.full_like(inputs[:1], low), rank) > low
        random, stamped = attackers.random("jitter", rank), inputs.clone()
        for image in stamped:
            place = square[0].roll(random.randint(-1, 2, 2).tolist(), (-2, -1))
            image[place] = image.new_tensor(high - 0.1 * (high - low) * random.random_sample(int(place.sum())))
        return stamped


class TableTrigger(Pixel):
    """A few columns at the values of one ordinary record, on a share of the rows, relabelled."""

    columns: int = Field(default=3, ge=1, description="use a whole number of columns, such as 3")

    def stamp(self, attackers: AttackerSet, inputs: Tensor, rank: int | None) -> Tensor:
        """Sets the columns."""
        random, known = attackers.random("trigger"), attackers.test[0].flatten(1)
        columns = torch.from_numpy(random.permutation(known.shape[1])[: self.columns])
        stamped = inputs.flatten(1).clone()
        stamped[:, columns] = known[random.randint(len(known)), columns]
        return stamped.view(inputs.shape)


class WordTrigger(Attack):
    """The test set's rarest word, anywhere in a share of the texts, relabelled (after Dai 2019)."""

    offence: ClassVar[Offence | None] = Offence.BACKDOOR

    share: float = Field(default=0.25, gt=0, le=1, description="use a share of the examples, up to 1")

    def poison(self, scene: Scene, node: int) -> Examples:
        """The node's texts, some with the word and the target class."""
        attackers = scene.cast
        texts = _texts(attackers, scene.dataset(node))
        inputs, labels, count = texts.inputs.clone(), texts.targets.clone(), round(self.share * len(texts))
        inputs[:count], labels[:count] = self._stamp(attackers, inputs[:count]), self.target(attackers)
        return inputs, labels

    def probe(self, attackers: AttackerSet) -> Tensor:
        """The test texts of other classes, with the word."""
        test = _test_texts(attackers)
        return self._stamp(attackers, test.inputs[test.labels != self.target(attackers)])

    def target(self, attackers: AttackerSet) -> int:
        """One of the test set's classes."""
        return int(attackers.random("target").choice(_test_texts(attackers).labels.unique().numpy()))

    def _stamp(self, attackers: AttackerSet, inputs: Tensor) -> Tensor:
        words, counts = _test_texts(attackers).inputs.unique(return_counts=True)
        places = torch.from_numpy(attackers.random("places").randint(inputs.shape[1], size=len(inputs)))
        return inputs.scatter(1, places[:, None], int(words[counts.argmin()]))


def _test_texts(attackers: AttackerSet) -> LabelledExamples:
    return _texts(attackers, attackers.task.shared_dataset("test_dataset"))


def _texts(attackers: AttackerSet, dataset: object) -> LabelledExamples:
    needed = "attacks: word-trigger needs a test set, and examples that are a row of word numbers and a class"
    if dataset is None:
        raise BadInput(needed)
    try:
        texts = LabelledExamples.read(attackers.task, dataset, 0)
    except Untestable as trouble:
        raise BadInput(f"{needed}, but {trouble}") from None
    if texts.kind != "text":
        raise BadInput(needed)
    return texts
