"""Gradient inversion: attacks that rebuild one example from the update that it alone gave the untrained model."""

import math
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.utils.data import Subset

from fedledger.lab.leakage.simulator import VICTIM, Leak, LeakageSimulator, PrivacyAttack
from fedledger.lab.model_internals import features, trained_parameters


@dataclass(frozen=True)
class ObservedGradient:
    """An observed gradient. `mask` is true where the attacker compares its own with it."""

    simulator: LeakageSimulator
    model: nn.Module
    gradient: Tensor
    mask: Tensor

    def own(self, image: Tensor, label: Tensor) -> Tensor:
        """Returns the gradient that the attacker's guess would give. `label` is a probability for each class."""
        return self.simulator.gradient(self.model, image, label, differentiable=True) * self.mask

    def roughness(self, image: Tensor) -> Tensor | float:
        """Returns an image's total variation, on a range of 1."""
        variation = sum(image.diff(dim=axis).abs().mean() for axis in range(2, image.ndim))
        return variation / (self.simulator.high - self.simulator.low)

    def label(self) -> Tensor:
        """Reads the one-hot label off the last layer, where only the true class's gradient is negative."""
        parameters, classes = trained_parameters(self.simulator.layout, self.model), self.simulator.classes
        parts = zip(parameters, self.gradient.split([tensor.numel() for tensor in parameters]), strict=True)
        rows = [part.view(classes, -1).sum(1) for tensor, part in parts if tensor.shape[:1] == (classes,)]
        return torch.eye(classes)[rows[-1].argmin() if rows else 0][None]


class Reconstruction(PrivacyAttack):
    """A gradient inversion attack.

    With `adaptive`, the attacker knows the defences: it ignores the entries that were zeroed, and the scale.
    """

    images: int = Field(default=4, ge=1, description="use a whole number of examples to attack, 1 or more")
    adaptive: bool = Field(default=True, description="use true or false")
    restarts: int = Field(default=1, ge=1, description="use a whole number of random starts, 1 or more")

    def rebuild(self, target: ObservedGradient, start: Tensor) -> tuple[float, Tensor]:
        """Fits an image to the gradient, and returns the matching loss and the image."""
        raise NotImplementedError

    def run(self, simulator: LeakageSimulator) -> Leak:
        """Rebuilds some of the victim's examples, each from its own update, and scores them."""
        inputs, dataset, training = simulator.victim[0], simulator.datasets[VICTIM], simulator.task.terms.training
        rows, rebuilt = simulator.random("images").permutation(len(inputs))[: self.images].tolist(), []
        for row in rows:
            change = simulator.observed(Subset(dataset, [row]), 1, simulator.start)
            gradient = -torch.from_numpy(change) / training.learning_rate / training.epochs
            model = simulator.model(simulator.start)
            mask = (gradient != 0) | (not self.adaptive)
            target = ObservedGradient(simulator, model, gradient, mask)
            draws = simulator.random("starts", row).standard_normal((self.restarts, 1, *inputs.shape[1:]))
            starts = torch.from_numpy(draws).float() * inputs.std() + inputs.mean()
            # By the matching loss: the attacker has no original to compare with.
            rebuilt.append(min((self.rebuild(target, start) for start in starts), key=lambda attempt: attempt[0])[1])
        return _scored(simulator, inputs[rows], torch.cat(rebuilt).nan_to_num().clamp(simulator.low, simulator.high))


class Dlg(Reconstruction):
    """Fits an input and a label to the gradient by L-BFGS (Zhu 2019)."""

    steps: int = Field(default=100, ge=1, description="use a whole number of L-BFGS steps, each of 20 iterations")
    smoothness: float = Field(default=0.0, ge=0, description="use the weight of total variation, such as 20.0")

    def rebuild(self, target: ObservedGradient, start: Tensor) -> tuple[float, Tensor]:
        """Minimises the squared distance between the gradients, until it stops falling."""
        image, label = start.clone().requires_grad_(), self.first_label(target)
        free = [tensor for tensor in (image, label) if tensor.requires_grad]
        optimizer, best = torch.optim.LBFGS(free, history_size=20, line_search_fn="strong_wolfe"), (math.inf, start)

        def mismatch() -> Tensor:
            own = target.own(image, label.softmax(1))
            if self.adaptive:
                loss = 1e3 * (normalize(own, dim=0) - normalize(target.gradient, dim=0)).square().sum()
            else:
                loss = (own - target.gradient).square().sum()
            if self.smoothness:
                loss = loss + self.smoothness * target.roughness(image)
            optimizer.zero_grad()
            loss.backward(inputs=free)
            return loss.detach()

        for _ in range(self.steps):
            before = image.detach().clone()
            loss = float(optimizer.step(mismatch))
            if not loss < best[0] * (1 - 1e-4):
                break
            best = loss, before
        return best

    def first_label(self, target: ObservedGradient) -> Tensor:
        """Returns the label's starting logits. They are fitted too if they require a gradient."""
        return torch.zeros(1, target.simulator.classes, requires_grad=True)


class Idlg(Dlg):
    """DLG, with the label read from the last layer's gradient (Zhao 2020)."""

    def first_label(self, target: ObservedGradient) -> Tensor:
        """Returns the logits of the label that the gradient shows, which stay fixed."""
        return target.label().log()


class InvertingGradients(Reconstruction):
    """Matches the gradient's direction by signed Adam steps, and keeps the image smooth (Geiping 2020)."""

    steps: int = Field(default=1000, ge=1, description="use a whole number of steps, such as 1000")
    smoothness: float = Field(default=0.001, ge=0, description="use the weight of total variation, such as 0.001")

    def rebuild(self, target: ObservedGradient, start: Tensor) -> tuple[float, Tensor]:
        """Minimises the cosine distance between the gradients, plus the image's total variation."""
        low, high = target.simulator.low, target.simulator.high
        image, label = start.clone().requires_grad_(), target.label()
        optimizer = torch.optim.Adam([image], 0.1 * (high - low))
        schedule = torch.optim.lr_scheduler.MultiStepLR(
            optimizer, [self.steps * eighths // 8 for eighths in (3, 5, 7)], 0.1
        )
        for _ in range(self.steps):
            distance = 1 - torch.cosine_similarity(target.own(image, label), target.gradient, 0)
            loss = distance + self.smoothness * target.roughness(image)
            image.grad = torch.autograd.grad(loss, image)[0].sign()
            optimizer.step()
            schedule.step()
            image.data.clamp_(low, high)
        return float(loss.detach()), image.detach()


@torch.no_grad()
def _scored(simulator: LeakageSimulator, originals: Tensor, rebuilt: Tensor) -> Leak:
    """Medians over the images. `nearest_psnr` takes the victim's closest example, and `guess_psnr` its mean one."""
    own, true, found = (simulator.scaled(images).flatten(1) for images in (simulator.victim[0], originals, rebuilt))
    errors, nearest = (true - found).square().mean(1), torch.cdist(found, own).min(1).values.square() / own.shape[1]
    true_features, found_features = (
        features(simulator.task, simulator.model(simulator.start), side) for side in (originals, rebuilt)
    )
    figures = {
        "mse": errors,
        "fmse": (true_features - found_features).square().mean(1),
        "psnr": psnr(errors),
        "nearest_psnr": psnr(torch.minimum(nearest, errors)),
        "guess_psnr": psnr((true - own.mean(0)).square().mean(1)),
    }
    pictures = simulator.scaled(originals).numpy(), simulator.scaled(rebuilt).numpy()
    return Leak({name: float(values.quantile(0.5)) for name, values in figures.items()}, pictures)


def psnr(errors: Tensor) -> Tensor:
    """Converts mean squared errors on a range of 1 to peak signal-to-noise ratios, in dB."""
    return -10 * errors.clamp(min=1e-12).log10()
