"""Trains on a GAN's images in place of the node's own, so that only a shadow model's gradient is shared."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss
from torch.utils.data import TensorDataset

from fedledger.errors import BadInput
from fedledger.privacy.leakage_defences.protection import Protection
from fedledger.training.networks import descend
from fedledger.training.task import Task

_BATCH = 16
_WIDTH = 16
_STAGES = 30


class FedDsd(Protection):
    """Each image is redrawn by a generator that a discriminator trains against (Zhou 2024).

    The paper's shadow images lie close to the real ones, so the generator is given the real image and held near it.
    """

    reads_data: ClassVar[bool] = True

    steps: int = Field(default=300, ge=1, description="use a whole number of the GAN's training steps, such as 300")
    closeness: float = Field(default=100.0, ge=0, description="use the weight of the squared error, such as 100.0")

    def data(self, task: Task, dataset: Any) -> TensorDataset:
        """Trains the GAN on the node's images, and returns the shadow data."""
        images, labels = _images(task, dataset)
        middle, spread, channels = images.mean(), images.std().clamp(min=1e-6), images.shape[1]
        plain = (images - middle) / spread
        generator = nn.Sequential(
            nn.Conv2d(channels + 1, _WIDTH, 3, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(_WIDTH, channels, 3, padding=1)
        ).to(task.device)

        def redraw(real: Tensor) -> Tensor:
            drawn: Tensor = generator(torch.cat([real, torch.randn_like(real[:, :1])], 1))
            return drawn

        critic = nn.Sequential(
            *(nn.Conv2d(channels, _WIDTH, 3, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(_WIDTH, _WIDTH, 3, 2, 1)),
            *(nn.LeakyReLU(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(_WIDTH, 1)),
        ).to(task.device)

        def doubt(shown: Tensor, real: bool) -> Tensor:
            verdicts = critic(shown)
            return binary_cross_entropy_with_logits(verdicts, torch.full_like(verdicts, real))

        drawing, judging = (torch.optim.Adam(it.parameters(), 0.002, (0.5, 0.999)) for it in (generator, critic))
        schedules = [
            torch.optim.lr_scheduler.StepLR(it, -(-10 * self.steps // _STAGES), 0.5) for it in (drawing, judging)
        ]
        for _ in range(self.steps):
            real = plain[torch.randint(len(plain), (_BATCH,))]
            fake = redraw(real)
            descend(judging, doubt(real, True) + doubt(fake.detach(), False))
            descend(drawing, doubt(fake, True) + self.closeness * mse_loss(fake, real))
            for schedule in schedules:
                schedule.step()
        with torch.no_grad():
            shadows = torch.cat([redraw(part) for part in plain.split(256)]) * spread + middle
        return TensorDataset(shadows.clamp(images.min(), images.max()).cpu(), labels.cpu())


def _images(task: Task, dataset: Any) -> tuple[Tensor, Tensor]:
    examples = None if task.has("collate") else task.pairs(dataset)
    if examples is None or examples[0].ndim != 4:
        raise BadInput(
            "training.protections: feddsd needs examples that are a float image of channels, height and width, "
            "and a label, with no collate(); remove it"
        )
    inputs, labels = task.to_device(examples)
    return inputs.float(), labels
