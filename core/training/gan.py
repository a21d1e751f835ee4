"""A small conditional Wasserstein GAN with a gradient penalty (Gulrajani 2017), on the CPU."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fedledger.training.networks import descend, perceptron

_LATENT = 16
_BATCH = 64


class Gan:
    """A generator that draws within the range of some examples, and a critic that scores an input with a label."""

    def __init__(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        self._low, self._span = inputs.amin(0), (inputs.amax(0) - inputs.amin(0)).clamp(min=1e-6)
        self._rows, self._labels, self._classes = self._scaled(inputs), labels.long(), classes
        self._start = self._rows.mean(0).logit(0.01)
        self._generator = perceptron(_LATENT + classes, 128, self._rows.shape[1])
        self._critic = perceptron(self._rows.shape[1], 128, 1 + classes)

    def fit(self, steps: int, classifier: Callable[[Tensor], Tensor] | None = None, supervised: bool = False) -> None:
        """Trains the generator and the critic for some steps.

        Drawn inputs must also pass `classifier`, if one is given. If `supervised`, the critic also learns the labels.
        """
        generator_optimizer = torch.optim.Adam(self._generator.parameters(), 0.002, (0.5, 0.9))
        critic_optimizer = torch.optim.Adam(self._critic.parameters(), 0.002, (0.5, 0.9))
        for _ in range(steps):
            chosen = torch.randint(len(self._rows), (_BATCH,))
            real, labels = self._rows[chosen], self._labels[chosen]
            drawn = self.draw(labels)
            fake = self._scaled(drawn)
            between = real.lerp(fake.detach(), torch.rand(_BATCH, 1)).requires_grad_()
            (grads,) = torch.autograd.grad(self._score(between, labels).sum(), between, create_graph=True)
            true, false = self._score(real, labels), self._score(fake.detach(), labels)
            loss = (false - true).mean() + 10 * (grads.norm(dim=1) - 1).square().mean()
            if supervised:
                loss += cross_entropy(self._critic(real)[:, 1:], labels)
            descend(critic_optimizer, loss)
            class_loss = cross_entropy(classifier(drawn), labels) if classifier else 0
            descend(generator_optimizer, class_loss - self._score(fake, labels).mean())

    def draw(self, labels: Tensor) -> Tensor:
        """Generates one input for each label."""
        codes = torch.cat([torch.randn(len(labels), _LATENT), 3.0 * one_hot(labels, self._classes)], 1)
        shares: Tensor = (self._start + self._generator(codes)).sigmoid()
        return self._low + self._span * shares.view(-1, *self._low.shape)

    @torch.no_grad()
    def score(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Returns the critic's score for each example. Real examples score higher."""
        return self._score(self._scaled(inputs).clamp(-1, 2), labels.long())

    def _score(self, rows: Tensor, labels: Tensor) -> Tensor:
        scores: Tensor = self._critic(rows)
        return scores[:, 0] + scores[:, 1:].log_softmax(1).gather(1, labels[:, None])[:, 0]

    def _scaled(self, inputs: Tensor) -> Tensor:
        return ((inputs - self._low) / self._span).flatten(1)
