"""What is found out about columns from pooled sums: bins, categories, moments and the label's kind."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger.config.schema import Terms
from fedledger.config.tables import TableSettings
from fedledger.errors import BadInput
from fedledger.tables.column_answers import column_answers
from fedledger.tables.fixed_point import exp_of_negative, solve
from fedledger.tables.frequent_values import frequent_categories
from fedledger.tables.moments import column_moments
from fedledger.tables.pooling import local_sum
from fedledger.tables.reading.table import ColumnType, Table, TableSchema, TextColumn
from fedledger.tables.target import find_target
from fedledger.tables.trees.binning import find_bins

NUMBER = ColumnType(name="x", categorical=False)
numbers = st.lists(st.floats(-(2.0**100), 2.0**100, width=32) | st.integers(-3, 3).map(float), min_size=2, max_size=60)


def pooled(*columns):
    return local_sum([column_answers(Table(TableSchema(features=[]), 0, [column], None)) for column in columns])


def texts(*values):
    listed = sorted(set(values))
    return TextColumn(np.array([listed.index(value) for value in values], np.int32), listed)


def bins_of(*columns, bins=8, min_count=5):
    table = {"label": "y", "min_count": min_count}
    terms = Terms(algorithm="boosted-trees", sites=[{"name": "a"}], table=table, trees={"bins": bins})
    return find_bins(pooled(*columns), [NUMBER], terms)[0]


@given(numbers, st.integers(0, 60))
def test_bins_and_moments_do_not_depend_on_who_holds_which_rows(values, cut):
    column = np.array(values) + 0.0
    assert bins_of(column[:cut], column[cut:]) == bins_of(column)
    assert column_moments(pooled(column[cut:], column[:cut]), [0]) == column_moments(pooled(column), [0])


@given(numbers)
def test_no_bin_is_empty_and_none_is_too_many(values):
    column = np.array(values) + 0.0
    feature = bins_of(column, min_count=1)
    assert set(feature.bins_of(column)) == set(range(len(feature.edges) + 1))
    assert len(feature.edges) < 8


def test_bins_hold_about_equal_shares_beside_a_heavy_value():
    column = np.concatenate([np.zeros(5000), np.random.default_rng(0).lognormal(5, 2, 7000)])
    counts = np.bincount(bins_of(column).bins_of(column))
    assert counts[0] == 5000
    assert counts[1:] == pytest.approx(1000, rel=0.25)


def test_no_edge_is_a_value_that_one_row_holds():
    column = np.random.default_rng(0).normal(size=300).astype(np.float32).astype(float)
    assert not set(bins_of(column, bins=256).edges) & set(column)


def test_a_category_counts_by_its_pooled_rows():
    sites = texts(*["Łódź"] * 3, *["rare"] * 4, *["Bern"] * 9), texts(*["Łódź"] * 2, *["BERN"] * 6)
    assert frequent_categories(pooled(*sites), {0: 5}, 10) == {0: ["Bern", "Łódź"]}


def test_the_variance_of_large_close_numbers_is_precise():
    column = 1.7e9 + np.random.default_rng(0).normal(0, 3600, 1000)
    assert column_moments(pooled(column), [0])[0].squares == pytest.approx(column.var() * 1000, rel=1e-6)


def target_of(values, **settings):
    schema = TableSchema(features=[], label=NUMBER)
    table = Table(schema, len(values), [], np.array(values, float))
    return find_target(local_sum([column_answers(table)]), schema, TableSettings(**settings))


@pytest.mark.parametrize(
    ("values", "settings", "classes"),
    [
        ([-1, 1] * 10, {}, ["-1", "1"]),
        ([1, 2, 3] * 10, {}, ["1", "2", "3"]),
        ([1, 2, 3] * 10, {"objective": "regression"}, []),
        (list(range(30)) * 10, {}, []),
        ([0, 1] * 99 + [2], {"objective": "classification"}, ["0", "1", "2"]),
    ],
)
def test_the_label_is_a_class_or_a_quantity(values, settings, classes):
    assert target_of(values, **settings).classes == classes


@pytest.mark.parametrize(("values", "message"), [([0, 1] * 99 + [11], "mistyped"), ([1] * 20, "nothing to learn")])
def test_an_unclear_label_is_refused(values, message):
    with pytest.raises(BadInput, match=message):
        target_of(values)


def test_the_portable_exponential_agrees_with_numpys():
    values = -np.geomspace(1e-9, 600, 1000)
    assert exp_of_negative(values) == pytest.approx(np.exp(values), rel=1e-12, abs=0)


def test_the_portable_solver_agrees_with_numpys():
    rows, right = np.random.default_rng(0).normal(size=(2, 40, 6))
    assert solve(rows.T @ rows, right[:6]) == pytest.approx(np.linalg.solve(rows.T @ rows, right[:6]))
