"""What a model predicts: one of the label's classes, or a number."""

import numpy as np

from fedledger.config.tables import TableSettings
from fedledger.errors import BadInput
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array
from fedledger.tables.frequent_values import frequent_categories, frequent_keys
from fedledger.tables.moments import category_counts, column_moments, row_counts, spread_of
from fedledger.tables.pooling import PooledSum
from fedledger.tables.prefix_search import numbers_at
from fedledger.tables.reading.table import Column, TableSchema, TextColumn

MAX_CLASSES = 100
# A label of whole numbers with more values than this is taken for a quantity.
_MOST_INFERRED_CLASSES = 10


class LabelTarget(Document):
    """The label's classes in order or, for regression, none. Regression is fitted to `(label - mean) / spread`."""

    name: str
    classes: list[str] = []
    mean: float = 0.0
    spread: float = 1.0

    @property
    def outputs(self) -> int:
        """The margins that a model gives for each row. Two classes need one."""
        return len(self.classes) if len(self.classes) > 2 else 1

    @property
    def class_values(self) -> list[int] | list[str]:
        """The classes as whole numbers, if all of them are, and otherwise as text."""
        whole = all(name.removeprefix("-").isdecimal() for name in self.classes)
        return list(map(int, self.classes)) if whole else self.classes

    def encode_label(self, label: Column) -> Array:
        """Returns each row's class by index, or -1 if it is none of them. For regression it returns the label."""
        if isinstance(label, TextColumn):
            return label.coded_as(self.classes)
        if not self.classes:
            return label
        indices = np.full(len(label), -1, np.int32)
        for index, name in enumerate(self.classes):
            indices[label.astype(np.float32) == np.float32(name)] = index
        return indices

    def goals(self, label: Column) -> Array:
        """Returns, for each output and row, what a perfect model would give: 0 or 1, or the standardised label."""
        encoded = self.encode_label(label)
        if not self.classes:
            return np.array([(encoded - self.mean) / self.spread])
        wanted = [1] if self.outputs == 1 else range(self.outputs)
        return np.array([encoded == index for index in wanted], np.float64)


def find_target(pooled: PooledSum, schema: TableSchema, settings: TableSettings) -> LabelTarget:
    """Works out from pooled counts whether the label is a class or a quantity. Raises `BadInput` if that is unclear."""
    assert schema.label
    name, column = schema.label.name, len(schema.features)
    rows, _ = row_counts(pooled, column + 1)
    floors = {column: 1 if settings.objective == "classification" else settings.min_count}
    if schema.label.categorical:
        if settings.objective == "regression":
            raise BadInput(f"table.objective: regression needs numbers, and the label {name!r} holds text")
        classes = frequent_categories(pooled, floors, MAX_CLASSES)[column]
        return _classification(name, classes, rows - sum(category_counts(pooled, {column: classes})[column]), settings)
    if settings.objective != "regression":
        counts = frequent_keys(pooled, floors, MAX_CLASSES)[column]
        values, others = numbers_at(np.array(list(counts), np.uint64), 32), rows - sum(counts.values())
        few_codes = len(values) <= _MOST_INFERRED_CLASSES and np.array_equal(values, np.rint(values))
        if settings.objective or (few_codes and 20 * others < rows):
            classes = [np.format_float_positional(np.float32(value), trim="-") for value in values]
            return _classification(name, classes, others, settings)
    moments = column_moments(pooled, [column])[column]
    return LabelTarget(name=name, mean=moments.mean, spread=spread_of(moments, rows))


def _classification(name: str, classes: list[str], others: int, settings: TableSettings) -> LabelTarget:
    if others and (settings.objective or len(classes) == MAX_CLASSES):
        raise BadInput(f"table.label: {name!r} has over {MAX_CLASSES} classes; group them, or predict another column")
    if others:
        raise BadInput(
            f"table.label: {name!r} has the classes {classes}, and {others} rows with values that fewer than "
            f"{settings.min_count} rows share; correct those if they are mistyped, or else set objective in [table] to "
            '"classification" or "regression"'
        )
    if len(classes) < 2:
        raise BadInput(f"table.label: {name!r} is {classes[0]!r} in every row, so there is nothing to learn")
    return LabelTarget(name=name, classes=classes)
