"""Differentially private logistic regression, by noise on the inputs, on the output, or on the objective.

Two data sets are adjacent if one record is replaced. Each row is scaled to norm 1, which needs no knowledge of the data
and changes no linear model's answer. With more than two classes, one model a class shares the epsilon.
"""

import numpy as np
from pydantic import Field
from scipy import optimize, special, stats

from fedledger.crypto.csprng import Csprng
from fedledger.errors import Failure
from fedledger.lab.systems.system import Comparison, System, Testbed
from fedledger.protocol.layout import Array
from fedledger.training.randomness import gaussian

# The logistic loss's second derivative is at most this.
_CURVATURE = 0.25


def spherical_noise(stream: Csprng, count: int, size: int, rate: float) -> Array:
    """Draws `count` vectors with density proportional to exp(-rate * norm): any direction, and a Gamma length."""
    directions = gaussian(stream, count * size).numpy().reshape(count, size)
    lengths = stats.gamma.ppf(stream.uniform(count), size, scale=1 / rate)
    noise: Array = directions * (lengths / np.linalg.norm(directions, axis=1))[:, None]
    return noise


def randomised_response(stream: Csprng, labels: Array, classes: int, epsilon: float) -> Array:
    """Keeps each label exp(epsilon) times as often as it gives any one other (Warner 1965)."""
    kept = stream.uniform(len(labels)) < special.expit(epsilon - np.log(classes - 1))
    others = (labels + 1 + (stream.uniform(len(labels)) * (classes - 1)).astype(int)) % classes
    return np.where(kept, labels, others)


def unit_rows(rows: Array) -> Array:
    """Appends a 1 to each row, for the intercept, and scales it to norm 1."""
    extended = np.column_stack([rows, np.ones(len(rows))])
    scaled: Array = extended / np.linalg.norm(extended, axis=1, keepdims=True)
    return scaled


def minimise(rows: Array, signs: Array, penalty: float, tilt: Array | float = 0.0) -> Array:
    """Returns the weights w that minimise the mean logistic loss + penalty * |w|^2 / 2 + tilt . w."""

    def loss_and_gradient(weights: Array) -> tuple[float, Array]:
        margins = signs * (rows @ weights)
        loss = -special.log_expit(margins).mean() + penalty * weights @ weights / 2 + np.sum(tilt * weights)
        return loss, -(signs * special.expit(-margins)) @ rows / len(rows) + penalty * weights + tilt

    options = {"gtol": 1e-9, "ftol": 0}
    found = optimize.minimize(loss_and_gradient, np.zeros(rows.shape[1]), jac=True, method="L-BFGS-B", options=options)
    # The guarantees are those of the exact minimiser.
    if np.abs(found.jac).max() > 1e-6 * max(1, np.abs(rows).max()):
        raise Failure("systems: logistic regression did not converge; raise penalty")
    weights: Array = found.x
    return weights


class Perturbation(System):
    """Logistic regression on the pooled records with noise in one place, beside the same without noise."""

    epsilon: float = Field(default=1.0, ge=0.001, le=1000, description="use a number from 0.001 to 1000, such as 1.0")
    penalty: float = Field(default=0.001, gt=0, description="use the L2 penalty on the mean loss, such as 0.001")

    def run(self, testbed: Testbed) -> list[Comparison]:
        """Fits the private model and the plain one, and scores both on the test set."""
        rows, labels, test = unit_rows(testbed.pooled[0]), testbed.pooled[1], unit_rows(testbed.test[0])
        private = self.fit(rows, labels, testbed.classes, Csprng())
        plain = _columns([minimise(rows, signs, self.penalty) for signs in _one_against_rest(labels, testbed.classes)])
        return testbed.compare(test @ private, "no noise", test @ plain, self.epsilon)

    def fit(self, rows: Array, labels: Array, classes: int, stream: Csprng) -> Array:
        """Returns a column of weights for each class, from rows of norm 1 at most."""
        problems = _one_against_rest(labels, classes)
        return _columns([self.fit_binary(rows, signs, self.epsilon / len(problems), stream) for signs in problems])

    def fit_binary(self, rows: Array, signs: Array, epsilon: float, stream: Csprng) -> Array:
        """Returns the weights for labels of 1 and -1."""
        raise NotImplementedError


class InputPerturbation(Perturbation):
    """Each record is noised once before it leaves its owner, so nobody is trusted (after Duchi 2013)."""

    def fit(self, rows: Array, labels: Array, classes: int, stream: Csprng) -> Array:
        """Spends half of epsilon on the row, which can move by 2, and half on the label."""
        noisy_rows = rows + spherical_noise(stream, len(rows), rows.shape[1], self.epsilon / 4)
        return super().fit(noisy_rows, randomised_response(stream, labels, classes, self.epsilon / 2), classes, stream)

    def fit_binary(self, rows: Array, signs: Array, epsilon: float, stream: Csprng) -> Array:
        """Adds no more noise."""
        return minimise(rows, signs, self.penalty)


class OutputPerturbation(Perturbation):
    """A trusted trainer adds noise to the weights of a logistic regression (Chaudhuri 2011, algorithm 1)."""

    def fit_binary(self, rows: Array, signs: Array, epsilon: float, stream: Csprng) -> Array:
        """Sizes the noise by the minimiser's sensitivity, 2 / (n * penalty)."""
        count, size = rows.shape
        noise = spherical_noise(stream, 1, size, count * self.penalty * epsilon / 2)[0]
        weights: Array = minimise(rows, signs, self.penalty) + noise
        return weights


class ObjectivePerturbation(Perturbation):
    """A trusted trainer adds a random linear term to a logistic regression's loss (Chaudhuri 2011, algorithm 2)."""

    def fit_binary(self, rows: Array, signs: Array, epsilon: float, stream: Csprng) -> Array:
        """Pays for the loss's curvature from epsilon, and raises the penalty if that would leave nothing."""
        (count, size), penalty = rows.shape, self.penalty
        left = epsilon - 2 * np.log1p(_CURVATURE / (count * penalty))
        if left <= 0:
            penalty, left = _CURVATURE / (count * np.expm1(epsilon / 4)), epsilon / 2
        return minimise(rows, signs, penalty, spherical_noise(stream, 1, size, left / 2)[0] / count)


def _one_against_rest(labels: Array, classes: int) -> list[Array]:
    """Two classes need only one model."""
    positives = [1] if classes == 2 else range(classes)
    return [np.where(labels == positive, 1.0, -1.0) for positive in positives]


def _columns(models: list[Array]) -> Array:
    return np.column_stack([-models[0], models[0]] if len(models) == 1 else models)
