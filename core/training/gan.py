"""A small conditional Wasserstein GAN with a gradient penalty (Gulrajani 2017), on the CPU."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fedledger.training.networks import descend, perceptron

_LATENT = 16
_BATCH = 64


class Gan:
    """It draws within the range of the examples. Its critic scores an input together with a label."""

    def __init__(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        self._low, self._span = inputs.amin(0), (inputs.amax(0) - inputs.amin(0)).clamp(min=1e-6)
        self._rows, self._labels, self._classes = self._scaled(inputs), labels.long(), classes
        self._start = self._rows.mean(0).logit(0.01)
        self._generator = perceptron(_LATENT + classes, 128, self._rows.shape[1])
        self._critic = perceptron(self._rows.shape[1], 128, 1 + classes)

    def fit(self, steps: int, classifier: Callable[[Tensor], Tensor] | None = None, supervised: bool = False) -> None:
        """Drawn inputs must also pass a `classifier`. If `supervised`, the critic also learns the real labels."""
        drawing, judging = (
            torch.optim.Adam(it.parameters(), 0.002, (0.5, 0.9)) for it in (self._generator, self._critic)
        )
        for _ in range(steps):
            chosen = torch.randint(len(self._rows), (_BATCH,))
            real, labels = self._rows[chosen], self._labels[chosen]
            fake = self._scaled(drawn := self.draw(labels))
            between = real.lerp(fake.detach(), torch.rand(_BATCH, 1)).requires_grad_()
            (grads,) = torch.autograd.grad(self._score(between, labels).sum(), between, create_graph=True)
            true, false = self._score(real, labels), self._score(fake.detach(), labels)
            loss = (false - true).mean() + 10 * (grads.norm(dim=1) - 1).square().mean()
            if supervised:
                loss += cross_entropy(self._critic(real)[:, 1:], labels)
            descend(judging, loss)
            doubt = cross_entropy(classifier(drawn), labels) if classifier else 0
            descend(drawing, doubt - self._score(fake, labels).mean())

    def draw(self, labels: Tensor) -> Tensor:
        codes = torch.cat([torch.randn(len(labels), _LATENT), 3.0 * one_hot(labels, self._classes)], 1)
        shares: Tensor = (self._start + self._generator(codes)).sigmoid()
        return self._low + self._span * shares.view(-1, *self._low.shape)

    @torch.no_grad()
    def score(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self._score(self._scaled(inputs).clamp(-1, 2), labels.long())

    def _score(self, rows: Tensor, labels: Tensor) -> Tensor:
        scores: Tensor = self._critic(rows)
        return scores[:, 0] + scores[:, 1:].log_softmax(1).gather(1, labels[:, None])[:, 0]

    def _scaled(self, inputs: Tensor) -> Tensor:
        return ((inputs - self._low) / self._span).flatten(1)
