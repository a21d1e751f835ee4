"""The deep autoencoding Gaussian mixture (Zong 2018), with two components."""

import torch
from torch import Tensor, nn

from fedledger.protocol.layout import Array, Weights
from fedledger.training.networks import descend, filled, perceptron
from fedledger.training.randomness import seed_everything
from fedledger.training.state_dict import weights_of


class _Dagmm(nn.Module):
    shares: Tensor
    means: Tensor
    covariances: Tensor

    def __init__(self, size: int, with_deviation: bool) -> None:
        super().__init__()
        self._features = features = 4 if with_deviation else 3
        self.encoder, self.decoder = perceptron(size, 60, 30, 10, 1), perceptron(1, 10, 30, 60, size)
        self.estimator = nn.Sequential(nn.Linear(features, 10), nn.Tanh(), nn.Dropout(0.5), nn.Linear(10, 2))
        for name, shape in {"shares": (2,), "means": (2, features), "covariances": (2, features, features)}.items():
            self.register_buffer(name, torch.zeros(shape))
        self.double()

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's features, and the mean squared error."""
        code = self.encoder(rows)
        rebuilt = self.decoder(code)
        error = (rows - rebuilt).norm(dim=1) / (rows.norm(dim=1) + 1e-6)
        features = [code[:, 0], error, torch.cosine_similarity(rows, rebuilt), (rows.std(1, correction=0) + 1e-6).log()]
        return torch.stack(features[: self._features], 1), (rows - rebuilt).square().mean()

    def estimate(self, features: Tensor) -> None:
        memberships = self.estimator(features).softmax(1).T + 1e-9
        weights = memberships / memberships.sum(1, keepdim=True)
        self.shares, self.means = memberships.mean(1), weights @ features
        gaps = features - self.means[:, None]
        self.covariances = (weights[..., None] * gaps).mT @ gaps + 1e-3 * torch.eye(self._features)

    def energy(self, features: Tensor) -> Tensor:
        normal = torch.distributions.MultivariateNormal(self.means, self.covariances)
        energies: Tensor = -(normal.log_prob(features[:, None]) + self.shares.log()).logsumexp(1)
        return energies


def fit(clean: Array, with_deviation: bool, seed: int) -> Weights:
    """Trains the network on samples of clean updates, and gives its weights with the fitted mixture."""
    seed_everything(seed)
    rows, network = torch.from_numpy(clean), _Dagmm(clean.shape[1], with_deviation)
    optimizer = torch.optim.Adam(network.parameters(), 0.003)
    for _ in range(200):
        features, error = network(rows)
        network.estimate(features)
        collapse = network.covariances.diagonal(dim1=1, dim2=2).reciprocal().sum()
        descend(optimizer, rows.shape[1] * error + 0.1 * network.energy(features).mean() + 0.005 * collapse)
    with torch.no_grad():
        network.eval().estimate(network(rows)[0])
    return weights_of(network)


def energies(arrays: Weights, rows: Array, with_deviation: bool) -> Array:
    """Each row's energy, which is its negative log likelihood under the mixture."""
    network = filled(_Dagmm(rows.shape[1], with_deviation), arrays)
    return network.energy(network(torch.from_numpy(rows))[0]).numpy()
