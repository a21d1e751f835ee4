"""Statistics over rows, held to pandas, and their floor and noise."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger.config.schema import Config
from fedledger.privacy.accounting import epsilon
from fedledger.protocol.channel import REFUSAL
from fedledger.protocol.model_file import decode_weights
from fedledger.tables.reading.table import TextColumn
from fedledger.tables.rows.private_statistics import UNIT, bounded_sums, noise_scale
from fedledger.tables.summary import TableSummary, joined_ranges, text_summary

from support.tables import Chainless, in_parts, loans, write_project

FRAME = loans(900)
NUMBERS = ["age", "income", "debt", "late"]
BOUNDS = {"age": [0, 100], "job": ["clerk", "nurse"]}
PRIVACY = {"mode": "local", "epsilon": 2.0}


def summary_of(folder, frame, **settings):
    return TableSummary.decode(
        Chainless(write_project(folder, in_parts(frame, 10, 30), "statistics", **settings)).model_file()
    )


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    return summary_of(tmp_path_factory.mktemp("statistics"), FRAME)


def column(summary, name):
    return next(found for found in summary.columns if found.name == name)


@pytest.mark.parametrize("name", NUMBERS)
def test_the_figures_of_a_number_match_pandas(summary, name):
    found, values = column(summary, name), FRAME[name]
    assert found.count == values.count()
    assert found.missing == values.isna().sum()
    assert found.mean == pytest.approx(values.mean(), rel=1e-12)
    assert found.variance == pytest.approx(values.var(), rel=1e-12)
    assert found.quantiles == pytest.approx(
        {share: values.quantile(float(share)) for share in found.quantiles}, rel=1e-12
    )
    assert len(found.quantiles) == 7
    assert found.counts == np.histogram(values.dropna(), [-np.inf, *found.edges, np.inf])[0].tolist()
    assert summary.correlations[name] == pytest.approx(FRAME[NUMBERS].corr()[name].to_dict(), abs=1e-8)


def test_the_counts_of_a_text_match_pandas(summary):
    job = column(summary, "job")
    assert dict(zip(job.categories, job.counts, strict=True)) == FRAME.job.value_counts().to_dict()


def test_nothing_is_said_of_values_that_too_few_rows_have(tmp_path):
    frame = FRAME[:60].assign(rare=[7.25] * 4 + [None] * 56, name=lambda rows: rows.id)
    found = summary_of(tmp_path, frame)
    assert column(found, "rare").mean is None
    assert "rare" not in found.correlations
    assert column(found, "name").categories == []
    assert list(column(found, "age").quantiles) == ["0.25", "0.5", "0.75"]


@given(st.lists(st.integers(0, 8), min_size=1, max_size=12).filter(lambda counts: sum(counts) >= 5))
def test_no_small_count_is_shown_or_follows_from_the_total(counts):
    edges, joined = joined_ranges(list(range(1, len(counts))), counts, 5)
    assert joined == np.add.reduceat(counts, [0, *edges]).tolist()
    assert not [count for count in joined if 0 < count < 5]
    text = text_summary("x", sum(counts), 0, {str(place): count for place, count in enumerate(counts)}, 5)
    assert not [count for count in [*text.counts, text.other] if 0 < count < 5]


def test_private_statistics_are_near_the_truth_and_never_the_same(tmp_path):
    frame = loans(20_000)
    first, second = (summary_of(tmp_path / name, frame, table={"bounds": BOUNDS}, privacy=PRIVACY) for name in "ab")
    assert [found.name for found in first.columns] == ["age", "job"]
    assert column(first, "age").mean == pytest.approx(frame.age.mean(), abs=0.5)
    assert column(first, "age").variance == pytest.approx(frame.age.var(), rel=0.05)
    assert column(first, "age").quantiles["0.5"] == pytest.approx(frame.age.median(), abs=2)
    assert column(first, "job").other == pytest.approx((frame.job == "farmer").sum(), abs=100)
    assert first != second


@given(st.floats(-1e30, 1e30) | st.just(np.nan), st.sampled_from(["clerk", "pilot"]))
def test_one_record_moves_the_sums_by_no_more_than_the_noise_allows_for(age, job):
    sums = [bounded_sums(np.array([age]), BOUNDS["age"]), bounded_sums(TextColumn(np.array([0]), [job]), BOUNDS["job"])]
    assert np.square(np.concatenate(sums)).sum() <= 4 * UNIT**2


def test_the_noise_keeps_within_the_agreed_epsilon(tmp_path):
    terms = Config.load(write_project(tmp_path, [FRAME], "statistics", table={"bounds": BOUNDS}, privacy=PRIVACY)).terms
    assert 1.95 < epsilon(noise_scale(terms) / (2 * UNIT), 1, 1e-5) <= 2.001


def test_a_site_adds_noise_of_the_agreed_scale_once_and_answers_nothing_else(tmp_path):
    bounds = {"job": [f"absent-{number}" for number in range(2000)]}
    alone = Chainless(write_project(tmp_path, [FRAME], "statistics", table={"bounds": bounds}, privacy=PRIVACY))
    alone.train()
    (_, _, keys, _), (step, _, request, reply), _ = alone.traffic
    noise = decode_weights(reply)["masked"].view(np.int64)[2:]
    assert noise.std() == pytest.approx(noise_scale(alone.config.terms), rel=0.1)
    alone.restart(0)
    alone.ask(1, "0-keys", {0: keys})
    assert alone.ask(1, step, {0: request})[0] == reply
    assert alone.ask(1, "2-row-counts", {0: request})[0] == REFUSAL
