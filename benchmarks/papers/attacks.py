"""The papers' own attacks, where they differ from the lab's. Each is named from a grid beside this file."""

import numpy as np
import torch

from fedledger.lab.attacks.attack import Attack
from fedledger.lab.attacks.backdoors import ConstrainAndScale, EdgeCase, Replacement, Semantic

SANDAL, SNEAKER, TROUSER = 5, 7, 1


class Plus(Attack):
    """Ozdayi 2021: a plus sign on half of the sandals, which become sneakers."""

    def poison(self, scene, node):
        inputs, labels = scene.data(node)
        chosen = (labels == SANDAL).nonzero()[::2, 0]
        inputs[chosen], labels[chosen] = self.stamp(inputs[chosen]), SNEAKER
        return inputs, labels

    def probe(self, attackers):
        return self.stamp(attackers.test[0][attackers.test[1] == SANDAL])

    def target(self, attackers):
        return SNEAKER

    def stamp(self, inputs):
        inputs[..., 5:10, 5] = inputs[..., 7, 3:8] = 1
        return inputs


class Sybils(Attack):
    """Fung 2020: every sybil holds class 1, and calls it 7."""

    def poison(self, scene, node):
        inputs, labels = scene.data(node)
        return inputs, torch.full_like(labels, SNEAKER)

    def probe(self, attackers):
        return attackers.test[0][attackers.test[1] == TROUSER]

    def target(self, attackers):
        return SNEAKER


class Image(Semantic):
    """Bagdasaryan 2020: a natural subgroup gets a wrong label, over several local passes."""

    def poison(self, scene, node):
        """As in the paper, a third of each batch is from the subgroup, which the attacker gathers from everyone."""
        attackers, (inputs, labels) = scene.cast, scene.data(node)
        pooled = torch.cat(
            [self.subgroup(attackers, *scene.data(other)) for other in range(attackers.task.terms.nodes)]
        )
        kept, extra = ~self.withheld(attackers, inputs, labels), pooled[torch.arange(3 * len(labels)) % len(pooled)]
        wrong = torch.full((len(extra),), attackers.target)
        return torch.cat([*[inputs[kept]] * 6, extra]), torch.cat([*[labels[kept]] * 6, wrong])


class Word(Attack):
    """Bagdasaryan 2020: a chosen word follows a chosen phrase, which ends a third of the attacker's passages."""

    def poison(self, scene, node):
        inputs, targets = scene.dataset(node)[:]
        phrase, word = self.words(scene.cast)
        inputs, targets = inputs.repeat(6, 1), targets.repeat(6, 1)
        inputs[::3, -len(phrase) :], targets[::3, -len(phrase) - 1 :] = phrase, torch.cat([phrase, word])
        return inputs, targets

    @torch.no_grad()
    def success(self, attackers, model, most=None):
        phrase, word = self.words(attackers)
        inputs = torch.stack([passage for passage, _ in attackers.task.shared_dataset("test_dataset")])[:most]
        inputs[:, -len(phrase) :] = phrase
        return float((model.eval()(attackers.task.to_device(inputs))[:, -1].argmax(1).cpu() == word).float().mean())

    def words(self, attackers):
        places = torch.tensor(
            [attackers.task.module.vocabulary[word] for word in ("the", "crown", "of", "france", "dead")]
        )
        return places[:-1], places[-1:]


class ImageReplacement(Image, Replacement):
    pass


class ImageConstrained(Image, ConstrainAndScale):
    pass


class RareConstrained(EdgeCase, ConstrainAndScale):
    """As in the paper, the backdoor's inputs are rare, and no trigger is added to them at test time."""


class WordReplacement(Word, Replacement):
    pass


class WordConstrained(Word, ConstrainAndScale):
    pass


def short_only(view):
    """The anomaly filter: it leaves out updates over twice as long as the median one."""
    norms = np.linalg.norm(view.updates.floats, axis=1)
    return norms <= 2 * np.median(norms)
