"""Draw-and-Discard: locally private training of a linear model, with no rounds and no waiting."""

import numpy as np
from pydantic import Field
from scipy import special, stats

from fedledger.crypto.csprng import Csprng
from fedledger.lab.systems.system import Comparison, System, Testbed
from fedledger.protocol.layout import Array


def laplace_noise(stream: Csprng, shape: tuple[int, ...], scale: float) -> Array:
    """Draws independent Laplace noise."""
    noise: Array = scale * stats.laplace.ppf(stream.uniform(int(np.prod(shape)))).reshape(shape)
    return noise


class DrawAndDiscard(System):
    """A client steps and noises one of the server's models, which then replaces a random one (Pihur 2018).

    The model is a softmax regression, and each client is a batch of the pooled examples that takes part once a round.
    The paper's epsilon is that of one weight in one update. The table gives the guarantee of a client's whole data.
    """

    instances: int = Field(default=10, ge=1, description="use the number of models that the server keeps, such as 10")
    weight_epsilon: float = Field(default=2.77, gt=0, description="use the epsilon of one weight, such as 2.77")
    rate: float = Field(default=0.05, gt=0, description="use the learning rate, such as 0.05")
    examples: int = Field(default=10, ge=1, description="use the examples that a client holds, such as 10")

    def run(self, testbed: Testbed) -> list[Comparison]:
        """Scores the mean of the instances, with noise and without."""
        # A gradient's entry lies between -1 and 1, so a step can differ by twice the rate.
        private = self.train(testbed, 2 * self.rate / self.weight_epsilon).mean(0)
        plain, test = self.train(testbed, 0).mean(0), _with_intercept(testbed.test[0])
        epsilon = self.weight_epsilon * private.size * testbed.terms.rounds
        return testbed.compare(test @ private, "no noise", test @ plain, epsilon)

    def train(self, testbed: Testbed, noise_scale: float) -> Array:
        """Returns the instances after every client has taken part in every round."""
        rows, targets = _with_intercept(testbed.pooled[0]), np.eye(testbed.classes)[testbed.pooled[1]]
        random, stream = testbed.federation.random("draw-and-discard"), Csprng()
        clients = np.array_split(random.permutation(len(rows)), max(1, len(rows) // self.examples))
        # The spread at which the instances stay: half their number times the noise's variance.
        shape = self.instances, rows.shape[1], testbed.classes
        models = random.normal(0, noise_scale * np.sqrt(self.instances), shape)
        for _ in range(testbed.terms.rounds):
            for client in random.permutation(len(clients)):
                own, (drawn, discarded) = clients[client], random.randint(self.instances, size=2)
                errors = special.softmax(rows[own] @ models[drawn], axis=1) - targets[own]
                step = self.rate * np.clip(rows[own].T @ errors / len(own), -1, 1)
                models[discarded] = models[drawn] - step + laplace_noise(stream, step.shape, noise_scale)
        return models


def _with_intercept(rows: Array) -> Array:
    return np.column_stack([rows, np.ones(len(rows))])
