"""FedDSD (Zhou 2024): a GAN makes shadow data, a private shadow model trains on it, and only its change is shared."""

import hashlib
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss
from torch.utils.data import Subset, TensorDataset

from fedledger.crypto.csprng import Csprng
from fedledger.errors import BadInput
from fedledger.privacy.leakage_defences.protection import Protection
from fedledger.protocol.layout import Layout, Weights, apply_delta, parameters_of
from fedledger.training.gan import Gan
from fedledger.training.networks import descend
from fedledger.training.randomness import gaussian
from fedledger.training.task import Task

_BATCH = 16
_WIDTH = 16


class ShadowData(TensorDataset):
    """Generated images with the real labels. `secret` is a hash of the real images, which only their owner knows."""

    def __init__(self, images: Tensor, labels: Tensor, secret: bytes) -> None:
        super().__init__(images, labels)
        self.secret = secret


class FedDsd(Protection):
    """Shares the change of a private shadow model that trains on a GAN's images (Zhou 2024).

    The shadow model is the global model plus a secret offset, whose direction stays from round to round. The offset
    follows from the node's records, so it survives a restart, and an auditor who is shown them can replay the node.
    """

    reads_data: ClassVar[bool] = True

    generator: Literal["redraw", "noise"] = Field(default="redraw", description='use "redraw" or "noise"')
    steps: int = Field(default=300, ge=1, description="use a whole number of the GAN's training steps, such as 300")
    closeness: float = Field(default=100.0, ge=0, description="use the weight of the squared error, such as 100.0")
    offset: float = Field(default=0.2, ge=0, description="use a share of each tensor's norm, such as 0.2")

    def data(self, task: Task, dataset: Any) -> ShadowData:
        """Trains the GAN on the node's images, and returns one shadow image for each."""
        images, labels = _images(task, dataset)
        if self.generator == "noise":
            shadows = self._drawn_from_noise(images, labels)
        else:
            shadows = self._redrawn(images.to(task.device)).cpu()
        return ShadowData(shadows, labels, hashlib.sha256(images.contiguous().numpy().data).digest())

    def weights(self, layout: Layout, dataset: Any, weights: Weights) -> Weights:
        """Returns the shadow model's weights. Data that did not come from `data` gets the global ones."""
        whole = dataset.dataset if isinstance(dataset, Subset) else dataset
        if not isinstance(whole, ShadowData):
            return weights
        parameters = parameters_of(layout, weights)
        offsets = gaussian(Csprng(whole.secret), len(parameters)).numpy()
        for tensor, values, _ in layout.spans():
            if tensor.role == "parameter" and tensor.size:
                offsets[values] *= self.offset * np.sqrt(np.square(parameters[values], dtype=np.float64).mean())
        return apply_delta(layout, weights, offsets)

    def _drawn_from_noise(self, images: Tensor, labels: Tensor) -> Tensor:
        """A generator that is given only noise and the class."""
        if labels.ndim != 1 or labels.is_floating_point() or labels.min() < 0:
            raise BadInput('training.protections: feddsd draws from noise only for classes; use generator = "redraw"')
        gan = Gan(images, labels, int(labels.max()) + 1)
        gan.fit(self.steps, supervised=True)
        with torch.no_grad():
            return torch.cat([gan.draw(part) for part in labels.long().split(256)])

    def _redrawn(self, images: Tensor) -> Tensor:
        """A generator that is given the real image and held near it, as the paper's 33 dB between the two implies."""
        mean, deviation, channels = images.mean(), images.std().clamp(min=1e-6), images.shape[1]
        standardised = (images - mean) / deviation
        generator = nn.Sequential(
            nn.Conv2d(channels + 1, _WIDTH, 3, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(_WIDTH, channels, 3, padding=1)
        ).to(images.device)
        discriminator = nn.Sequential(
            *(nn.Conv2d(channels, _WIDTH, 3, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(_WIDTH, _WIDTH, 3, 2, 1)),
            *(nn.LeakyReLU(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(_WIDTH, 1)),
        ).to(images.device)

        def redraw(real: Tensor) -> Tensor:
            drawn: Tensor = generator(torch.cat([real, torch.randn_like(real[:, :1])], 1))
            return drawn

        def adversarial_loss(shown: Tensor, real: bool) -> Tensor:
            logits = discriminator(shown)
            return binary_cross_entropy_with_logits(logits, torch.full_like(logits, real))

        drawing = torch.optim.Adam(generator.parameters(), 0.002, (0.5, 0.999))
        judging = torch.optim.Adam(discriminator.parameters(), 0.002, (0.5, 0.999))
        for _ in range(self.steps):
            real = standardised[torch.randint(len(images), (_BATCH,))]
            fake = redraw(real)
            descend(judging, adversarial_loss(real, True) + adversarial_loss(fake.detach(), False))
            descend(drawing, adversarial_loss(fake, True) + self.closeness * mse_loss(fake, real))
        with torch.no_grad():
            shadows = torch.cat([redraw(part) for part in standardised.split(256)]) * deviation + mean
        return shadows.clamp(images.min(), images.max())


def _images(task: Task, dataset: Any) -> tuple[Tensor, Tensor]:
    examples = None if task.has("collate") else task.pairs(dataset)
    if examples is None or examples[0].ndim != 4:
        raise BadInput(
            "training.protections: feddsd needs examples that are a float image of channels, height and width, "
            "and a label, with no collate(); remove it"
        )
    return examples[0].float(), examples[1]
