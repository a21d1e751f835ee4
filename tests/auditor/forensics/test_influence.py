"""Shapley values: of games whose values are known, and of real runs."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_model

from fedledger.auditor.forensics.influence import opposite_orders, shapley_values
from fedledger.config.schema import Config
from fedledger.training.task import Task

from support.projects import DIGITS, VALIDATION, command, project, query, run_here

FLIPPER = 3
FLIPS_LABELS = f"""
def dataset(node):
    inputs, targets = share(node.index, node.count).tensors
    return TensorDataset(inputs, 9 - targets if node.index == {FLIPPER} else targets)
"""
NORMALISES = "def model(): return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))"


def finished(folder, nodes, aggregation, *task):
    settings = f"nodes = {nodes}\nrounds = 3\n[training]\nlearning_rate = 0.2\n[aggregation]\n{aggregation}"
    config = project(folder, settings, DIGITS, VALIDATION, *task)
    run_here(config)
    return config, folder / "run"


def fall_in_loss(config, run):
    task = Task(Config.load(config))
    model, (inputs, labels) = task.model().eval(), task.shared_dataset("validation_dataset").tensors
    first = task.loss(model(inputs), labels).item()
    load_model(model, run / "model.safetensors")
    return first - task.loss(model(inputs), labels).item()


@pytest.fixture(scope="module")
def flipped(tmp_path_factory):
    return finished(tmp_path_factory.mktemp("influence"), 10, 'rule = "mean"', FLIPS_LABELS)


@given(st.integers(0, 2**32 - 1), st.integers(1, 5))
def test_one_pair_of_orders_gives_the_exact_values_of_a_quadratic_game(seed, count):
    random, players = np.random.default_rng(seed), list(range(count))
    terms = random.standard_normal((count, count))

    def gain(coalition):
        return terms[np.ix_(list(coalition), list(coalition))].sum()

    exact = shapley_values(gain, list(map(list, permutations(players))))
    assert exact == pytest.approx(dict(enumerate((terms.sum(0) + terms.sum(1)) / 2)))
    assert shapley_values(gain, list(opposite_orders(players, 1, random))) == pytest.approx(exact)


def test_the_values_add_up_to_the_fall_in_validation_loss(flipped):
    rows = query("influence", flipped[1])
    assert sum(row["influence"] for row in rows) == pytest.approx(fall_in_loss(*flipped), abs=1e-5)


def test_a_label_flipper_ranks_last_and_is_alone_in_doing_harm(flipped):
    rows = query("influence", flipped[1])
    assert rows[-1]["index"] == FLIPPER
    assert [row["index"] for row in rows if row["influence"] < 0] == [FLIPPER]


def test_the_report_shows_the_values_only_when_asked(flipped):
    run = flipped[1]
    command("audit", "report", run)
    assert "Shapley" not in (run / "report.html").read_text()
    command("audit", "report", run, "--influence")
    assert f"{query('influence', run)[-1]['influence']:+.4f}" in (run / "report.html").read_text()


def test_the_values_add_up_under_a_median_with_momentum_and_buffers(tmp_path):
    config, run = finished(tmp_path, 4, 'rule = "median"\noptimizer = "momentum"', NORMALISES)
    rows = query("influence", run)
    assert sum(row["influence"] for row in rows) == pytest.approx(fall_in_loss(config, run), abs=1e-5)


def test_hidden_updates_cannot_be_valued(tmp_path):
    run = finished(tmp_path, 3, 'hiding = "masking"')[1]
    assert "hides them" in command("audit", "influence", run, status=2).stderr
