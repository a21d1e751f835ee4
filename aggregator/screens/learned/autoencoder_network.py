"""An autoencoder of samples of updates, plain or variational."""

import numpy as np
import torch
from torch import Tensor, nn

from fedledger.protocol.layout import Array, Weights
from fedledger.training.networks import descend, filled, perceptron
from fedledger.training.randomness import seed_everything
from fedledger.training.state_dict import weights_of

_LATENT = 20


class _Autoencoder(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.encoder, self.decoder = perceptron(size, 128, 2 * _LATENT), perceptron(_LATENT, 128, size)

    def forward(self, rows: Tensor, sampled: bool = False) -> tuple[Tensor, Tensor]:
        """Each row's squared error, and its code's divergence from a standard normal, both for each coordinate."""
        means, logarithms = self.encoder(rows).chunk(2, 1)
        codes = means + torch.randn_like(means) * (logarithms / 2).exp() if sampled else means
        divergence = (means.square() + logarithms.exp() - 1 - logarithms).sum(1) / rows.shape[1]
        return (self.decoder(codes) - rows).square().mean(1), divergence


def fit(clean: Array, variational: bool, seed: int) -> Weights:
    """Trains an autoencoder on samples of clean updates, and gives its weights."""
    seed_everything(seed)
    rows, network = torch.from_numpy(clean).float(), _Autoencoder(clean.shape[1])
    optimizer = torch.optim.Adam(network.parameters(), 0.002)
    for _ in range(200):
        errors, divergence = network(rows[torch.randint(len(rows), (64,))], variational)
        descend(optimizer, (errors + divergence if variational else errors).mean())
    return {name: np.nan_to_num(array) for name, array in weights_of(network).items()}


def errors(arrays: Weights, rows: Array) -> Array:
    """Each row's mean squared reconstruction error under the autoencoder with these weights."""
    found: Array = filled(_Autoencoder(rows.shape[1]), arrays).double()(torch.from_numpy(rows))[0].numpy()
    return found
