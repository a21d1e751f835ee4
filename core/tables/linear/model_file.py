"""A linear model in the columns' own units, as a JSON file and as a scikit-learn estimator."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array
from fedledger.tables.fixed_point import dot
from fedledger.tables.linear.design import LinearFeature
from fedledger.tables.reading.table import TextColumn, canonical_text
from fedledger.tables.target import LabelTarget


class LinearInput(Document):
    """One column. A number has one coefficient and a value for when it is missing; a text has one for each category."""

    name: str
    missing: float | None = None
    categories: list[str] | None = None


class LinearModelFile(Document):
    """`coef` and `intercept` are scikit-learn's `coef_` and `intercept_`. A regression has no `classes`."""

    format: Literal[1] = 1
    label: str
    classes: list[str]
    inputs: list[LinearInput]
    coef: list[list[float]]
    intercept: list[float]

    @classmethod
    def of(cls, features: Sequence[LinearFeature], target: LabelTarget, weights: Array) -> Self:
        """Undoes the standardisation of the features and of the label."""
        widths = [feature.width for feature in features]
        means = np.repeat([feature.mean for feature in features], widths)
        coef = weights[:, 1:] * target.spread / np.repeat([feature.spread for feature in features], widths)
        offsets = weights[:, 0] * target.spread + target.mean
        inputs = [
            LinearInput(name=feature.name, missing=feature.mean)
            if feature.categories is None
            else LinearInput(name=feature.name, categories=feature.categories)
            for feature in features
        ]
        intercept = [offset - dot(row, means) for offset, row in zip(offsets.tolist(), coef, strict=True)]
        return cls(label=target.name, classes=target.classes, inputs=inputs, coef=coef.tolist(), intercept=intercept)

    def matrix(self, frame: Any) -> Array:
        """Returns the columns that the coefficients multiply, from a data frame or any mapping of named columns."""
        blocks = []
        for column in self.inputs:
            if column.categories is None:
                numbers = np.asarray(frame[column.name], np.float64)
                blocks.append(np.where(np.isnan(numbers), column.missing or 0.0, numbers)[:, None])
            else:
                texts = [canonical_text(str(value)) for value in frame[column.name]]
                codes = TextColumn(np.arange(len(texts)), texts).coded_as(column.categories)
                blocks.append(codes[:, None] == np.arange(len(column.categories)))
        return np.concatenate(blocks, axis=1, dtype=np.float64)


def load_sklearn(path: Path | str) -> Any:
    """Loads a linear federation's `model.json` as a fitted scikit-learn pipeline that takes a data frame.

    Its last step is a `LogisticRegression` or a `LinearRegression`.
    """
    from sklearn.linear_model import LinearRegression, LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    model = LinearModelFile.decode(Path(path).read_bytes())
    if model.classes:
        estimator = LogisticRegression()
        estimator.classes_ = np.array(LabelTarget(name=model.label, classes=model.classes).class_values)
        estimator.coef_, estimator.intercept_ = np.array(model.coef), np.array(model.intercept)
    else:
        estimator = LinearRegression()
        estimator.coef_, estimator.intercept_ = np.array(model.coef[0]), model.intercept[0]
    estimator.n_features_in_ = len(model.coef[0])
    return make_pipeline(FunctionTransformer(model.matrix), estimator)
