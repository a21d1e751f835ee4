"""Lesion segmentation with a small U-Net, at hospitals whose scanners differ.

The scans are synthetic, so that the example needs no download. Replace `scans` to read your own from `node.data`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

SIZE = 32
# Each scanner's brightness, contrast and noise. The scanners repeat if there are more sites.
SCANNERS = ((0.0, 1.0, 0.4), (2.0, 0.5, 0.2), (-1.5, 2.0, 1.0), (0.5, 0.3, 0.15))


def scans(site: int, count: int, seed: int) -> TensorDataset:
    """Draws scans of two round lesions on uneven tissue, as a site's scanner shows them, with their masks."""
    draw = torch.Generator().manual_seed(seed)
    centres = 4 + (SIZE - 8) * torch.rand(count, 2, 1, 1, 2, generator=draw)
    radii = 2 + 4 * torch.rand(count, 2, 1, 1, generator=draw)
    pixels = torch.cartesian_prod(torch.arange(SIZE), torch.arange(SIZE)).view(SIZE, SIZE, 2)
    masks = ((pixels - centres).norm(dim=-1) < radii).any(1, keepdim=True).float()
    tissue = nn.functional.interpolate(0.3 * torch.randn(count, 1, 4, 4, generator=draw), SIZE, mode="bilinear")
    brightness, contrast, noise = SCANNERS[site % len(SCANNERS)]
    images = brightness + contrast * (masks + tissue) + noise * torch.randn(masks.shape, generator=draw)
    return TensorDataset(images, masks)


def block(inputs: int, outputs: int) -> nn.Sequential:
    """A convolution, batch normalisation and a ReLU."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    """A U-Net with one level below the full resolution."""

    def __init__(self) -> None:
        super().__init__()
        self.down, self.bottom, self.up = block(1, 8), block(8, 16), block(24, 8)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Scores each pixel. A positive score means lesion."""
        fine = self.down(images)
        coarse = nn.functional.interpolate(self.bottom(nn.functional.max_pool2d(fine, 2)), scale_factor=2)
        scores: Tensor = self.head(self.up(torch.cat([fine, coarse], 1)))
        return scores


def model() -> nn.Module:
    """The model that the hospitals train together."""
    return UNet()


def dataset(node: Any) -> TensorDataset:
    """This hospital's scans for training."""
    return scans(node.index, node.params["scans"], seed=2 * node.index)


def holdout(node: Any) -> TensorDataset:
    """Other scans of this hospital, on which it measures models."""
    return scans(node.index, 32, seed=2 * node.index + 1)


def dice(predicted: Tensor, masks: Tensor) -> Tensor:
    """Each scan's Dice score: twice the overlap, over the two areas."""
    return (2 * (predicted * masks).sum((1, 2, 3)) + 1) / ((predicted + masks).sum((1, 2, 3)) + 1)


def loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Binary cross-entropy plus the soft Dice loss."""
    return (
        nn.functional.binary_cross_entropy_with_logits(outputs, targets) + 1 - dice(outputs.sigmoid(), targets).mean()
    )


def optimizer(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    """Adam, whose state each hospital keeps from round to round."""
    return torch.optim.Adam(parameters, 0.02)


@torch.no_grad()
def evaluate(model: nn.Module, dataset: TensorDataset) -> dict[str, float]:
    """The mean Dice score."""
    device = next(model.parameters()).device
    scores = [dice((model(images.to(device)).cpu() > 0).float(), masks) for images, masks in DataLoader(dataset, 16)]
    return {"dice": torch.cat(scores).mean().item()}
