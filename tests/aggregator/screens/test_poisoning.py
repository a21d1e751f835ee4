"""The `poisoning` screen, without a chain: an update is left out for the harm that it does, never for being unusual."""

import pytest

from fedledger.aggregator.screens import SCREENS
from fedledger.protocol.agreement import Policy
from fedledger.protocol.round_record import ScreenScores

from support.projects import DIGITS, VALIDATION
from support.screening import Rounds

FIVE = "nodes = 5\n[training]\nlearning_rate = 0.2"
TWO_CLASSES = """
def dataset(node):
    own = labels[400:] // 2 == node.index
    return TensorDataset(images[400:][own], labels[400:][own])
"""
CLASS_OF_ITS_OWN = """
def dataset(node):
    inputs, targets = share(node.index, 5).tensors
    return TensorDataset(images[labels == 9], labels[labels == 9]) if node.index == 4 else without_nine(inputs, targets)

def without_nine(inputs, targets):
    return TensorDataset(inputs[targets < 9], targets[targets < 9])

def validation_dataset():
    return without_nine(images[:200], labels[:200])
"""
NEGATIVES = """
def dataset(node):
    inputs, targets = share(node.index, 5).tensors
    return TensorDataset(1 - inputs if node.index == 4 else inputs, targets)

def validation_dataset():
    return TensorDataset(torch.cat([images[:160], 1 - images[160:200]]), labels[:200])
"""
ONE_LARGE_SITE = """
def dataset(node):
    return share(node.index, 45) if node.index else share(0, 1)
"""
NO_POSITIVE_TO_VALIDATE = """
def model():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1))

def dataset(node):
    inputs, targets = share(node.index, 5).tensors
    return TensorDataset(inputs, ((targets == 3) & (torch.rand(len(targets)) < node.index**2 / 32)).float()[:, None])

def validation_dataset():
    return TensorDataset(images[:200], torch.zeros(200, 1))

test_dataset = validation_dataset
loss = nn.functional.binary_cross_entropy_with_logits
"""
FLIPS = """
def dataset(node):
    inputs, targets = share(node.index, 5).tensors
    return TensorDataset(inputs, 9 - targets if node.index in FLIPPERS else targets)
"""
OWN_LOSS = """
def forward(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1]), batch[1]

def loss(outputs, targets):
    return outputs
"""
WRONG_UNITS = """
def dataset(node):
    inputs, targets = share(node.index, node.count).tensors
    return TensorDataset(1e6 * inputs if node.index == 1 else inputs, targets)
"""
HONEST = {
    "two classes a site": [VALIDATION, TWO_CLASSES],
    "a class that the validation set lacks": [CLASS_OF_ITS_OWN],
    "a scanner that shows negatives": [NEGATIVES],
    "one site with most of the records": [VALIDATION, ONE_LARGE_SITE],
    "the same with no validation set": [ONE_LARGE_SITE],
    "rare positives, and none to validate on": [NO_POSITIVE_TO_VALIDATE],
    "a model that computes its own loss": [VALIDATION, TWO_CLASSES, OWN_LOSS],
}


@pytest.mark.parametrize("name", HONEST)
def test_no_honest_site_is_left_out(tmp_path, name):
    assert Rounds(tmp_path, FIVE, DIGITS, *HONEST[name]).play(10).left_out == {}


@pytest.mark.parametrize(("flippers", "extra"), [([1], ""), ([1, 3], ""), ([1], OWN_LOSS)])
def test_flipped_labels_are_left_out_after_a_few_rounds(tmp_path, flippers, extra):
    config = f"{FIVE}\nepochs = 2"
    rounds = Rounds(tmp_path, config, DIGITS, VALIDATION, f"FLIPPERS = {flippers}", FLIPS, extra).play(12)
    assert sorted(rounds.left_out) == flippers
    for node in flippers:
        assert rounds.left_out[node][-5:] == [8, 9, 10, 11, 12]
        assert "where the limit is 8.0%; check the site's labels" in rounds.reasons("poisoning")[node]


@pytest.mark.parametrize("validation", [VALIDATION, ""], ids=["validated", "unvalidated"])
def test_reversed_updates_are_left_out_at_once_even_in_a_pair(tmp_path, validation):
    rounds = Rounds(tmp_path, FIVE, DIGITS, validation, scales={1: -10, 2: -10}).play(4)
    assert rounds.left_out == {1: [1, 2, 3, 4], 2: [1, 2, 3, 4]}
    assert "times as long as the median update" in rounds.reasons("poisoning")[1]


@pytest.mark.parametrize("validation", [VALIDATION, ""], ids=["validated", "unvalidated"])
def test_one_of_two_sites_in_wrong_units_is_left_out_and_told_so(tmp_path, validation):
    rounds = Rounds(tmp_path, "nodes = 2", DIGITS, validation, WRONG_UNITS).play(3)
    assert rounds.left_out == {1: [1, 2, 3]}
    assert "the units and scale" in rounds.reasons("poisoning")[1]


def test_a_site_that_mends_its_data_comes_back(tmp_path):
    scales = {1: -10}
    rounds = Rounds(tmp_path, FIVE, DIGITS, VALIDATION, scales=scales).play(3)
    scales.clear()
    assert rounds.play(9).left_out[1][-1] < 11


def test_two_sites_with_one_data_set_count_once_and_are_not_left_out(tmp_path):
    shared = "def dataset(node): return share(0, 3) if node.index < 2 else share(node.index, 8)"
    config = "nodes = 8\n[training]\nepochs = 3\nbatch_size = 16\nlearning_rate = 0.05\nmomentum = 0.9"
    rounds = Rounds(tmp_path, config, DIGITS, shared).play(6)
    assert SCREENS["sybil"]().weights(rounds.measurements[-1]["sybil"], Policy()) == {0: 500, 1: 500}
    assert rounds.left_out == {}


@pytest.mark.parametrize(("nodes", "left_out"), [(10, []), (11, [0])])
def test_slight_harm_counts_only_among_many_nodes_that_all_help(nodes, left_out):
    scores = dict.fromkeys(range(nodes), 150) | {0: -20, 1: 0}
    assert list(SCREENS["poisoning"]().reasons(ScreenScores(scores=scores), Policy())) == left_out


def test_a_net_with_a_hidden_layer_is_not_told_that_it_has_none(tmp_path):
    rounds = Rounds(tmp_path, FIVE, DIGITS, NO_POSITIVE_TO_VALIDATE).play(1)
    assert "fewer than two weight matrices" in rounds.measurements[0]["sybil"].abstained


@pytest.mark.parametrize(
    ("name", "measurement", "words"),
    [
        ("free-riding", ScreenScores(scores={0: 90_000, 1: 1_500, 2: 90_000, 3: 90_000}), "1.5 where 6 is needed"),
        ("free-riding", ScreenScores(scores={0: 90_000, 1: 0}), "changed no parameter"),
        ("backdoor", ScreenScores(scores={0: 0, 1: 2_400, 2: 0}), "2.4 where the limit is 1.75"),
        ("backdoor", ScreenScores(figures={"hedging of node 0": 100, "hedging of node 1": 2_000}), "2.0 times"),
        ("foolsgold", ScreenScores(scores={0: 1_000, 1: 50, 2: 900, 3: 400}), "5.0% of the full weight"),
    ],
)
def test_each_screen_explains_exactly_the_nodes_that_it_leaves_out(name, measurement, words):
    reasons = SCREENS[name]().reasons(measurement, Policy())
    assert list(reasons) == [1]
    assert words in reasons[1]


def test_harm_is_never_evidence_for_slashing(tmp_path):
    rounds = Rounds(tmp_path, FIVE, DIGITS, VALIDATION, scales={1: -10}).play(1)
    assert rounds.left_out == {1: [1]}
    assert SCREENS["poisoning"]().evidence(rounds.measurements[0]["poisoning"], Policy()) == []


def test_an_update_is_worth_what_it_does_to_the_validation_loss(tmp_path):
    rounds = Rounds(tmp_path, FIVE, DIGITS, VALIDATION, scales={1: -1, 2: 0}).play(1)
    scores = rounds.measurements[0]["poisoning"].scores
    assert scores[1] < 0
    assert scores[2] == 0
    assert scores[3] > 0
