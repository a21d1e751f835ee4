"""`amend`, `stop`, `[stopping]` and `fetch --best` under `run`."""

import json
from dataclasses import replace

import numpy as np
import pytest

from fedledger.auditor.verdict import VerificationFailed
from fedledger.errors import BadInput
from fedledger.lab import run_federation

from support.projects import ENVIRONMENT, LINEAR, command, project, query, run_here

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
    assert [str(amendment) for amendment in finished.amendments] == ["from round 4, new terms and new code"]
    assert finished.ended_early == "The owner stopped the run after 4 of 50 rounds"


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


def test_without_an_earlier_version_later_rounds_are_skipped_and_never_faulted(tmp_path, monkeypatch):
    """The sybil screen's sums outlive the amendment, and a replay without them would give other scores."""
    config = project(tmp_path, "nodes = 3\nrounds = 2", LINEAR, VALIDATION)
    run = run_here(config).folder
    command("keep", run, config)
    project(tmp_path, 'nodes = 3\nrounds = 4\naggregation = { screens = ["sybil"] }', LINEAR, VALIDATION)
    command("amend", run, config)
    assert run_here(config).verdict.verified
    monkeypatch.setitem(ENVIRONMENT, "XDG_STATE_HOME", str(tmp_path / "someone else"))
    verdict = json.loads(command("audit", "verify", run, "--config", config, "--json", status=3).stdout)
    assert verdict["fault"] is None
    assert verdict["unreplayed"] == [1, 2, 3, 4]


def test_a_federation_on_tables_gains_a_site_and_changes_its_depth(tmp_path):
    generator = np.random.default_rng(0)
    for name in "abcd":
        rows = [f"{x:.3f},{y:.3f},{int(x + y > 0)}" for x, y in generator.normal(size=(60, 2))]
        (tmp_path / f"{name}.csv").write_text("\n".join(["x,y,label", *rows]))

    def write(names, rounds, trees):
        sites = ", ".join(f'{{ name = "{name}", data = "{name}.csv" }}' for name in names)
        settings = f'algorithm = "boosted-trees"\nrounds = {rounds}\nsites = [{sites}]\ntable = {{ label = "label" }}'
        (tmp_path / "federation.toml").write_text(f"{settings}\ntrees = {{ {trees} }}")
        return tmp_path / "federation.toml"

    run = run_federation(write("abc", 2, "depth = 1"), tmp_path / "run").folder
    assert "trees.bins: it is fixed" in command("amend", run, write("abc", 3, "bins = 8"), status=2).stderr
    command("amend", run, write("abcd", 3, "depth = 2"))
    amended = run_federation(tmp_path / "federation.toml", run)
    assert amended.rounds[-1]["included"] == [0, 1, 2, 3]
    assert amended.verdict.verified
