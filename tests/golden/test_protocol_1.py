"""Runs that release 0.1.0 made. They must open in every later release, so the fixture is never made again."""

import json
import tarfile

import pytest
from safetensors.numpy import load_file

from support.projects import ROOT, command, project, query

FINISHED = ["penalty", "central", "local", "masking", "overturn"]
ARITHMETIC = {"journal", "contract", "digest", "record", "selection", "updates", "aggregate", "step", "epsilon"}


@pytest.fixture
def runs(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/protocol-1/runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def own_config(run):
    return "--config", run / "project/federation.toml"


def verdict_of(run, status):
    return json.loads(command("audit", "verify", run, *own_config(run), "--json", status=status).stdout)


@pytest.mark.parametrize("name", FINISHED)
def test_chain_commitments_and_arithmetic_are_checked_and_only_the_old_screens_skipped(runs, name):
    verdict = verdict_of(runs / name, status=0 if name == "masking" else 3)
    assert {*ARITHMETIC, "task", "inventory", "latest-model", "snapshot"} <= set(verdict["passed"])
    assert set(verdict["skipped"]) == (set() if name == "masking" else {"screens", "weights", "evidence"})
    for reason in verdict["skipped"].values():
        assert "fedledger 0.1.0" in reason


@pytest.mark.parametrize("name", FINISHED)
def test_queries_report_export_fetch_and_withdraw_work(runs, name):
    run = runs / name
    last = query("rounds", run)[-1]["round"]
    assert query("round", run, last)["included"]
    assert query("node", run, 0)["status"] == "active"
    assert query("model", run, run / "model.safetensors")["round"] == last

    command("audit", "report", run, *own_config(run), "--out", runs / "report.html")
    assert ("fedledger 0.1.0" in (runs / "report.html").read_text()) == (name != "masking")
    command("audit", "export", run, *own_config(run), "--out", runs / "export")
    assert "The chain agrees" in command("audit", "check", runs / "export", "--chain", run).stdout
    command("fetch", run, "--out", runs / "fetched.safetensors")
    assert (runs / "fetched.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()

    assert "Withdrew 1 ether of stake" in command("withdraw", run, "--node", 0).stdout
    assert query("node", run, 0)["withdrawn"] > 10**18


def test_the_penalty_and_the_overturn_read_as_they_were(runs):
    rider = query("node", runs / "penalty", 3)
    assert rider["penalties"] == [{"round": 4, "offence": "free-riding", "stage": "forfeited"}]
    assert rider["slashed"] == 10**18
    assert [row["round"] for row in query("rounds", runs / "overturn") if row["overturned"]] == [2, 3]


def test_a_changed_update_still_fails_the_audit(runs):
    update = runs / "penalty/store/rounds/00002/updates/1.update"
    update.write_bytes((runs / "penalty/store/rounds/00001/updates/1.update").read_bytes())
    assert verdict_of(runs / "penalty", status=1)["fault"]["check"] == "updates"


def test_no_vote_is_cast_on_another_versions_run(runs):
    run = runs / "unfinished"
    journal = (run / "chain/journal.jsonl").read_bytes()
    for action in (["settle", run, *own_config(run)], ["dispute", run, 1, "--withheld"]):
        assert "fedledger 0.1.0" in command("audit", *action, status=2).stderr
    assert (run / "chain/journal.jsonl").read_bytes() == journal


def test_an_unfinished_run_goes_on_as_a_new_federation_in_the_way_that_the_error_says(runs):
    old = runs / "unfinished"
    said = command("run", old / "project/federation.toml", "--out", old, "--workers", 1, status=2).stderr
    assert "start_from" in said
    settings = 'start_from = "start.safetensors"\nnodes = 3\nrounds = 1'
    config = project(runs / "new", settings, (old / "project/task.py").read_text())
    command("fetch", old, "--out", runs / "new/start.safetensors")
    command("run", config, "--out", runs / "new/run", "--workers", 1)
    first = load_file(runs / "new/run/store/rounds/00000/model.safetensors")
    for name, weights in load_file(old / "model.safetensors").items():
        assert (first[name] == weights).all()
