"""A backdoor in a finished model: flagged inputs, BlockFLA's trace, pruning and FederatedReverse."""

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file

from fedledger.config.schema import Config
from fedledger.lab.attacks import ATTACKS
from fedledger.lab.attacks.attack import AttackerSet
from fedledger.training.task import Task

from support.lab import cell
from support.projects import DIGITS, VALIDATION, command, project, query, run_here

pytestmark = pytest.mark.xdist_group("mending")

CONVOLVING = """
images = images.view(-1, 1, 8, 8)

def model():
    layers = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 64, 5), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, 10))
"""


@pytest.fixture(scope="module")
def infected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("infected")
    project(folder, "", DIGITS, VALIDATION, CONVOLVING)
    result, home = cell(folder, "mean", "pixel", rounds=12, hostile=4, source='task = "task.py"')
    assert result.attack_success > 0.8
    return home / "run", AttackerSet(Task(Config.load(home / "federation.toml")), 4), result


@pytest.mark.parametrize("method", ["pruning", "reverse"])
def test_mending_takes_the_backdoor_out_and_is_recorded(infected, tmp_path, method):
    run, attackers, result = infected
    command("audit", "mend", run, method, "--out", tmp_path / "mended")
    model = attackers.task.model()
    load_model(model, tmp_path / "mended")
    assert ATTACKS["pixel"]().success(attackers, model) < 0.15
    assert (model(attackers.test[0]).argmax(1) == attackers.test[1]).float().mean() > result.curve[-1] - 0.06
    assert query("model", run, tmp_path / "mended")["round"] == 12
    assert query("verify", run)["verified"]


def test_triggered_inputs_are_flagged_and_traced_to_their_authors(infected, tmp_path):
    run, attackers, _ = infected
    stamped = ATTACKS["pixel"]().probe(attackers)[:100]
    save_file({"inputs": torch.cat([stamped, attackers.test[0][100:]])}, tmp_path / "inputs")
    flagged = [row["input"] for row in query("inspect", run, tmp_path / "inputs", "--out", tmp_path / "flagged")]
    assert sum(row < 100 for row in flagged) >= 80
    assert sum(row >= 100 for row in flagged) <= 12
    assert len(load_file(tmp_path / "flagged")["inputs"]) == len(flagged)
    for method in ("gain", "blockfla"):
        named = query("trace", run, tmp_path / "flagged", "--method", method)["named"]
        assert sorted(map(int, named)) == sorted(attackers.nodes)
    refused = command("audit", "trace", run, tmp_path / "flagged", "--method", "blockfla", "--charge", status=2)
    assert "calibrated evidence" in refused.stderr


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("pruning", "convolution layer"),
        ("prunning", "did you mean pruning"),
        ('{ use = "reverse", steps = 0 }', "steps"),
    ],
)
def test_a_method_that_cannot_mend_this_model_writes_nothing(tmp_path, method, words):
    run = run_here(project(tmp_path, 'nodes = 2\nrounds = 1\n[aggregation]\nrule = "mean"', DIGITS, VALIDATION)).folder
    assert words in command("audit", "mend", run, method, "--out", tmp_path / "mended", status=2).stderr
    assert not (tmp_path / "mended").exists()
