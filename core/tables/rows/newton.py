"""Linear and logistic regression over rows: a step of Newton's method a round, from masked sums.

The loss is scikit-learn's: the sum over the rows, plus half of `l2` times the squared weights, without the intercept.
"""

from collections.abc import Mapping

import numpy as np
from numba import njit

from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array, Weights
from fedledger.tables.column_answers import column_answers
from fedledger.tables.fixed_point import dot, probabilities, rounded, solve
from fedledger.tables.linear.design import DesignMatrix, LinearFeature, find_encoding, require_solvable
from fedledger.tables.linear.model_file import LinearModelFile
from fedledger.tables.messages import array_in, document_array, document_in
from fedledger.tables.pooling import Answer, PooledSum
from fedledger.tables.reading.table import Table
from fedledger.tables.rows.method import DESCRIPTION, RowPredictor, Scorer, schema_of
from fedledger.tables.target import LabelTarget, find_target

_BITS = 28
_STEP_SIZES = (1.0, 0.5, 0.25, 0.125, 0.03125)
# Adding one number to every class's intercept changes nothing, so the Hessian alone is singular.
_DAMPING = 1e-7


class EncodedColumns(Document):
    """The label's classes and every feature's encoding, as the first round agreed them."""

    target: LabelTarget
    features: list[LinearFeature]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weights: outputs, by the intercept and the encoded columns."""
        return self.target.outputs, 1 + sum(feature.width for feature in self.features)


class NewtonOverRows(RowPredictor):
    """The model is the description, the weights of the standardised columns, and the count of steps."""

    _site: "_EncodedSite | None" = None

    def next_model(self, pooled: PooledSum, model: Weights) -> Weights:
        """Takes a Newton step, shortened if the loss would rise steeply at its end."""
        if DESCRIPTION not in model:
            schema = schema_of(model)
            target = find_target(pooled, schema, self.terms.table)
            found = EncodedColumns(target=target, features=find_encoding(pooled, schema, self.terms.table.min_count))
            require_solvable(found.shape[0] * found.shape[1])
            start = {DESCRIPTION: document_array(found), "weights": np.zeros(found.shape), "steps": np.array([0])}
            model = model | start
        weights, request = model["weights"], {DESCRIPTION: model[DESCRIPTION]}
        penalty = np.full(weights.shape, self.terms.linear.l2)
        penalty[:, 0] = 0
        size = weights.size
        sums = pooled("derivatives", request, size * (size + 1)).reshape(size + 1, size) / 2.0**_BITS
        gradient, upper = sums[0].reshape(weights.shape) + penalty * weights, sums[1:]
        hessian = upper + np.triu(upper, 1).T + np.diag(penalty.ravel() + _DAMPING * upper[0, 0])
        step = -solve(hessian, gradient.reshape(-1, 1)).reshape(weights.shape)
        slopes = pooled("slopes", request | {"step": step}, len(_STEP_SIZES)) / 2.0**_BITS
        for length, slope in zip(_STEP_SIZES, slopes.tolist(), strict=True):
            if slope + dot(penalty * (weights + length * step), step) <= -dot(gradient, step) / 2:
                break
        return model | {"weights": weights + length * step, "steps": model["steps"] + 1}

    def answers(self, table: Table, model: Weights, secret: bytes) -> Mapping[str, Answer]:
        """Gives the loss's derivatives and, in the first round only, facts about the columns."""

        def site_for(request: Weights) -> tuple[_EncodedSite, Array]:
            described = document_in(request | model, DESCRIPTION, EncodedColumns)
            if self._site is None or self._site.described != described:
                self._site = _EncodedSite(table, described)
            return self._site, model.get("weights", np.zeros(described.shape))

        def derivatives(request: Weights) -> Array:
            site, weights = site_for(request)
            return site.derivatives(weights)

        def slopes(request: Weights) -> Array:
            site, weights = site_for(request)
            return site.slopes(weights, array_in(request, "step", np.float64, *weights.shape))

        return {"derivatives": derivatives, "slopes": slopes} | ({} if DESCRIPTION in model else column_answers(table))

    def target(self, model: Weights) -> LabelTarget:
        """Reads it from the description."""
        return document_in(model, DESCRIPTION, EncodedColumns).target

    def scorer(self, table: Table, model: Weights) -> Scorer:
        """Encodes the table once."""
        described = document_in(model, DESCRIPTION, EncodedColumns)
        design, target = DesignMatrix.of(described.features, table.features, table.rows), described.target
        return lambda later: design.margins(later["weights"]) * target.spread + target.mean

    def model_file(self, model: Weights) -> bytes:
        """Writes the coefficients in the columns' own units."""
        described = document_in(model, DESCRIPTION, EncodedColumns)
        file = LinearModelFile.of(described.features, described.target, model["weights"])
        return file.model_dump_json(indent=1, exclude_none=True).encode()


class _EncodedSite:
    """One site's design matrix."""

    def __init__(self, table: Table, described: EncodedColumns) -> None:
        assert table.label is not None
        self.described = described
        self._design = DesignMatrix.of(described.features, table.features, table.rows)
        self._goals = described.target.goals(table.label)

    def derivatives(self, weights: Array) -> Array:
        """Returns the gradient, and below it the upper triangle of the Hessian."""
        design, classifies = self._design, bool(self.described.target.classes)
        fitted = self._fitted(design.margins(weights))
        sums: Array = _derivatives(design.places, design.values, design.width, fitted, self._goals, classifies)
        return sums

    def slopes(self, weights: Array, step: Array) -> Array:
        """Returns the loss's slope along a step, at each of its trial lengths."""
        margins, change = self._design.margins(weights), self._design.margins(step)
        residuals = (self._fitted(margins + length * change) - self._goals for length in _STEP_SIZES)
        return np.array([rounded(residual * change, _BITS).sum() for residual in residuals])

    def _fitted(self, margins: Array) -> Array:
        return probabilities(margins) if self.described.target.classes else margins


@njit(cache=True, nogil=True)
def _derivatives(places: Array, values: Array, width: int, fitted: Array, goals: Array, classifies: bool) -> Array:
    outputs, entries, unit = len(fitted), values.shape[1], 2.0**_BITS
    sums = np.zeros((outputs * width + 1, outputs * width), np.int64)
    for row in range(len(values)):
        for first in range(outputs):
            share = fitted[first, row]
            for i in range(entries):
                at = first * width + places[row, i]
                sums[0, at] += np.int64(np.rint((share - goals[first, row]) * values[row, i] * unit))
                for second in range(first, outputs):
                    same = 1.0 if first == second else 0.0
                    curvature = share * (same - fitted[second, row]) if classifies else 1.0
                    factor = curvature * values[row, i] * unit
                    for j in range(i if first == second else 0, entries):
                        sums[at + 1, second * width + places[row, j]] += np.int64(np.rint(factor * values[row, j]))
    return sums
