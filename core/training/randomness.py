"""Seeds for the generators that a task uses, and noise that comes from none of them."""

import random
from functools import cache

import numpy as np
import torch

from fedledger.crypto.csprng import Csprng
from fedledger.crypto.seeds import derive


def seed_for(seed: int, *labels: object) -> int:
    """Derives a 32-bit seed from the run's, for the purpose that the labels name."""
    return int.from_bytes(derive(str(seed).encode(), *labels)[:4])


def seed_everything(seed: int) -> None:
    """Seeds the global generators of Python, numpy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    # Without an accelerator, torch's own call spends a millisecond on noting the seed for one.
    (torch.manual_seed if _accelerated() else torch.default_generator.manual_seed)(seed)


@cache
def _accelerated() -> bool:
    return torch.accelerator.is_available()


def gaussian(stream: Csprng, count: int) -> torch.Tensor:
    """Standard normal numbers, in float64."""
    return torch.from_numpy(2 * stream.uniform(count) - 1).erfinv_().mul_(2**0.5)
