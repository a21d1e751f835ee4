"""`amend`, `stop`, `[stopping]` and `fetch --best` under `run`."""

from dataclasses import replace

import pytest

from fedledger.auditor.verdict import VerificationFailed
from fedledger.errors import BadInput
from fedledger.lab import run_federation

from support.projects import LINEAR, command, project, query, run_here

VALIDATION = """
def validation_dataset():
    return dataset(None)
"""
# The sites' labels are reversed from round 3 on, so the model of round 2 is the best.
GOES_WRONG = """
def dataset(node, made_up=dataset):
    inputs, labels = made_up(node).tensors
    return torch.utils.data.TensorDataset(inputs, 1 - labels if node and node.round > 2 else labels)
"""
MEAN = '\n[aggregation]\nrule = "mean"\n'


def test_a_run_is_amended_and_stopped_while_it_trains_and_an_interrupted_one_has_a_report(tmp_path):
    config, run = project(tmp_path, "nodes = 2\nrounds = 50", LINEAR, VALIDATION), tmp_path / "run"
    done = set()

    def operate(label, trained, total):
        if label != "Training" or trained in done:
            return
        done.add(trained)
        if trained == 1:
            raise KeyboardInterrupt
        if trained == 2:
            project(
                tmp_path,
                'nodes = 3\nrounds = 50\naggregation = { optimizer = "momentum" }',
                LINEAR,
                VALIDATION,
                "# new",
            )
            assert "the run goes on" in command("amend", run, config).stdout
        if trained == 4:
            assert "model of round 4" in command("stop", run).stdout

    with pytest.raises(KeyboardInterrupt):
        run_federation(config, run, workers=1, progress=operate)
    assert "Verified" in (run / "report.html").read_text("utf-8")
    finished = run_federation(config, run, workers=1, progress=operate)
    assert [row["included"] for row in finished.rounds] == [[0, 1], [0, 1], [0, 1], [0, 1, 2]]
    assert finished.verdict.verified
    assert query("verify", run)["verified"]


@pytest.fixture(scope="module")
def stopped_early(tmp_path_factory):
    settings = f"nodes = 2\nrounds = 30\n[stopping]\npatience = 2{MEAN}"
    return run_here(project(tmp_path_factory.mktemp("early"), settings, LINEAR, GOES_WRONG, VALIDATION))


def test_a_run_stops_once_its_patience_is_spent_and_that_is_replayed(stopped_early):
    assert len(stopped_early.rounds) == 4
    assert stopped_early.verdict.verified
    assert {"stopping", "completion"} <= set(stopped_early.verdict.passed)


def test_fetch_gives_the_best_round_with_or_without_a_stopping_table(stopped_early, tmp_path):
    plain = run_here(project(tmp_path, f"nodes = 2\nrounds = 4{MEAN}", LINEAR, GOES_WRONG, VALIDATION))
    for name, run in (("recorded", stopped_early), ("measured", plain)):
        command("fetch", run.folder, "--best", "--out", tmp_path / name)
        assert query("model", run.folder, tmp_path / name)["round"] == 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("rounds = 30", "rounds = 3"), "cannot reach back"),
        (("rounds = 30", "rounds = 30\nmoney = { stake = 2.0 }"), "money.stake: it is fixed"),
        (("patience = 2", 'metric = "auc"'), "the task gives no 'auc'"),
        (("patience = 2", 'metric = "gain"'), "which way is better"),
        (("nn.Linear(4, 2)", "nn.Linear(4, 3)"), "cannot change the model's tensors"),
    ],
)
def test_an_amendment_that_cannot_hold_is_refused_with_the_cause(stopped_early, tmp_path, edit, message):
    for name in ("federation.toml", "task.py"):
        (tmp_path / name).write_text((stopped_early.folder.parent / name).read_text().replace(*edit))
    assert message in command("amend", stopped_early.folder, tmp_path / "federation.toml", status=2).stderr


def test_stopping_needs_a_validation_set(tmp_path):
    with pytest.raises(BadInput, match="validation_dataset"):
        run_here(project(tmp_path, "nodes = 2\nrounds = 2\nstopping = { patience = 1 }", LINEAR))


def test_an_aggregator_that_invents_validation_metrics_is_caught(tmp_path):
    class Flattering:
        def metrics(self, weights):
            return {"loss": 0.0, "accuracy": 1.0}

    def corrupt(aggregator):
        prepared = aggregator._builder.prepared
        aggregator._builder.prepared = lambda tools, *rest: prepared(
            replace(tools, validation_evaluator=Flattering()), *rest
        )

    config = project(tmp_path, f"nodes = 2\nrounds = 1\n[stopping]{MEAN}", LINEAR, VALIDATION)
    with pytest.raises(VerificationFailed, match="round 1, check stopping"):
        run_here(config, corrupt=corrupt)


def test_a_private_run_keeps_its_epsilon_through_an_amendment(tmp_path):
    settings = 'nodes = 2\nrounds = 3\nprivacy = { mode = "central", epsilon = 4.0 }'
    config = project(tmp_path, settings, LINEAR)

    def pause_after_one_round(aggregator):
        run = aggregator.run

        def pause(label, trained, total):
            if trained:
                raise KeyboardInterrupt

        aggregator.run = lambda gather, progress, channel: run(gather, pause, channel)

    with pytest.raises(KeyboardInterrupt):
        run_here(config, corrupt=pause_after_one_round)
    project(tmp_path, settings.replace("rounds = 3", "rounds = 4"), LINEAR)
    assert "break its epsilon" in command("amend", tmp_path / "run", config, status=2).stderr
    project(tmp_path, settings + "\ntraining = { learning_rate = 0.1 }", LINEAR)
    assert "as it was in round 1" in command("amend", tmp_path / "run", config, status=2).stderr
    command("keep", tmp_path / "run", project(tmp_path / "restored", settings, LINEAR))
    assert "from round 2" in command("amend", tmp_path / "run", config).stdout
    amended, unamended = run_here(config), run_here(config, "unamended")
    assert amended.verdict.verified
    assert [row["epsilon"] for row in amended.rounds] == [row["epsilon"] for row in unamended.rounds]
