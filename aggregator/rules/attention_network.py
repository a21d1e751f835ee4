"""Attention over a round's updates (Wan and Chen 2021)."""

import torch
from torch import Tensor, nn

from fedledger.protocol.layout import Array, Weights
from fedledger.training.networks import descend, filled, perceptron
from fedledger.training.randomness import seed_everything
from fedledger.training.state_dict import weights_of


def fit(features: Array, honest: Array, seed: int) -> Weights:
    """Trains the encoder so that the attended mean is that of the `honest` updates, and gives its weights.

    `features` is rounds by updates by features.
    """
    seed_everything(seed)
    rounds, marks, encoder = torch.from_numpy(features), torch.from_numpy(honest)[..., None], _encoder(features)
    wanted, optimizer = (rounds * marks).sum(1) / marks.sum(1), torch.optim.Adam(encoder.parameters(), 0.003)
    for _ in range(200):
        chosen = torch.randint(len(rounds), (16,))
        descend(optimizer, (_attended(encoder, rounds[chosen])[1] - wanted[chosen]).abs().mean())
    return weights_of(encoder)


def attend(arrays: Weights, features: Array) -> Array:
    """Each update's share of the attention, under the encoder with these weights."""
    return _attended(filled(_encoder(features), arrays), torch.from_numpy(features)[None])[0][0].numpy()


def _encoder(features: Array) -> nn.Module:
    return perceptron(features.shape[-1], 64, 32, bias=False).double()


def _attended(encoder: nn.Module, rounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each update's share, and the mean that those give."""
    keys, query = encoder(rounds), rounds.median(1).values
    for _ in range(5):
        shares = (10 * torch.cosine_similarity(encoder(query)[:, None], keys, 2)).softmax(1)
        query = (shares[..., None] * rounds).sum(1)
    return shares, query
