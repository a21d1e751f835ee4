"""Site state and evaluation in a run whose terms are amended."""

import json
from itertools import pairwise

import pytest

from fedledger.config.schema import Config
from fedledger.errors import BadInput
from fedledger.lab import run_federation

from support.projects import DIGITS, VALIDATION, command, project, run_here

HOLDOUT = "def holdout(node): return share(node.index, 9)"


def test_an_evaluation_and_then_ditto_are_agreed_mid_run(tmp_path):
    def terms(training=""):
        return project(tmp_path, f"nodes = 4\nrounds = 6\n[training]\n{training}", DIGITS, VALIDATION, HOLDOUT)

    config, run = terms(), tmp_path / "run"
    amendments = {1: "evaluate_only = true", 3: "ditto = 0.1"}

    def operate(label, trained, _):
        if label == "Training" and trained in amendments:
            command("amend", run, terms(amendments.pop(trained)))

    finished = run_federation(config, run, workers=1, progress=operate)
    assert finished.verdict.verified
    assert [row["included"] for row in finished.rounds] == [[0, 1, 2, 3]] * 6
    losses = [row["metrics"]["loss"] for row in finished.rounds]
    assert any(before == after for before, after in pairwise(losses))
    assert losses[-1] < losses[-2]
    rows = json.loads(command("gain", run, "--json").stdout)
    assert all(row["personal"] is not None for row in rows)


def test_no_round_is_best_where_the_shared_model_lacks_layers(tmp_path):
    settings = 'nodes = 2\nrounds = 1\ntraining.local_layers = ["2"]'
    run = run_here(project(tmp_path, settings, DIGITS, VALIDATION))
    assert "local_layers" in command("fetch", run.folder, "--best", "--out", tmp_path / "best", status=2).stderr
    with pytest.raises(BadInput, match="stopping"):
        Config.load(project(tmp_path, f"{settings}\nstopping.patience = 2", DIGITS, VALIDATION))
