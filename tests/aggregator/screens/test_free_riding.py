"""The `free-riding` screen, without a chain: an update must hold a gradient, whatever its data."""

from dataclasses import replace

import numpy as np
import pytest

from fedledger.aggregator.screens.free_riding import FreeRiding, structure
from fedledger.protocol.layout import parameters_of
from fedledger.protocol.round_record import EvidenceKind
from fedledger.protocol.update import Update, Updates

from support.projects import DIGITS, LINEAR
from support.screening import Rounds

RIDER = 2


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    """The third round of five honest nodes."""
    config = 'nodes = 5\naggregation.rule = "mean"\ntraining.learning_rate = 0.2'
    return Rounds(tmp_path_factory.mktemp("riders"), config, DIGITS).play(2).view()


def sending(view, changes):
    layout = view.updates.layout
    updates = {node: view.update(view.round, node) for node in view.updates.nodes}
    updates |= {node: Update.of_parameters(layout, change.astype(np.float32)) for node, change in changes.items()}
    return replace(view, updates=Updates.stack(layout, updates))


def noise(view):
    return 1e-3 * np.random.default_rng(0).standard_normal(view.updates.layout.parameter_size)


def last_global_change(view):
    before, after = (parameters_of(view.updates.layout, model) for model in view.models(2))
    return after - before


def evidence(view):
    return FreeRiding().evidence(FreeRiding().measure(view), view.policy)


def test_noise_has_no_structure_at_any_scale_of_its_rows():
    random = np.random.default_rng(0)
    assert abs(structure([random.standard_normal((64, 64)) * random.uniform(0.01, 100, (64, 1))])) < 4


def test_a_sum_of_outer_products_has_structure():
    random = np.random.default_rng(0)
    assert structure([random.standard_normal((64, 16)) @ random.standard_normal((16, 64))]) > 36


def test_honest_updates_are_all_judged_and_give_no_evidence(view):
    measurement = FreeRiding().measure(view)
    assert sorted(measurement.scores) == [0, 1, 2, 3, 4]
    assert FreeRiding().caveat(measurement, view.policy) is None
    assert evidence(view) == []


RIDES = {
    "no change": lambda view: 0 * noise(view),
    "noise": noise,
    "the last global change with noise": lambda view: last_global_change(view) + noise(view),
    "weight decay with noise": lambda view: noise(view) - 0.1 * parameters_of(view.updates.layout, view.model),
}


@pytest.mark.parametrize("ride", RIDES)
def test_an_update_without_training_is_evidence_and_gets_no_weight(view, ride):
    ridden = sending(view, {RIDER: RIDES[ride](view)})
    assert [(found.test, found.node) for found in evidence(ridden)] == [(EvidenceKind.EFFORT, RIDER)]
    assert FreeRiding().weights(FreeRiding().measure(ridden), view.policy) == {RIDER: 0}


@pytest.mark.parametrize("scale", [1e-4, -1, 1e4])
def test_the_size_and_sign_of_a_real_update_are_no_evidence(view, scale):
    own = view.update(view.round, RIDER).parameters(view.updates.layout)
    assert evidence(sending(view, {RIDER: scale * own})) == []


def test_it_abstains_where_most_updates_are_empty(view):
    idle = sending(view, dict.fromkeys([0, 1, 2], 0 * noise(view)))
    assert FreeRiding().measure(idle).abstained == "most updates are empty"


def test_on_a_model_with_one_matrix_only_an_empty_update_is_evidence(tmp_path):
    view = Rounds(tmp_path, "nodes = 4", LINEAR).view()
    assert [found.node for found in evidence(sending(view, {1: noise(view), 3: 0 * noise(view)}))] == [3]
