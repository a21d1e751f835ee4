"""The demo, and everything that can be asked of its folder."""

import csv
import io
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from safetensors.torch import load_file, load_model

from fedledger.auditor.locator import FederationLocator
from fedledger.config.schema import Config
from fedledger.storage.run_directory import RunDirectory
from fedledger.training.task import Task
from fedledger.user_code.own_projects import own_config, remember_project

from support.projects import ROOT, command, penalties, query

pytestmark = pytest.mark.xdist_group("demo")


@pytest.fixture
def task(demo):
    return Task(Config.load(demo[0] / "project" / "federation.toml"))


def test_exactly_the_cheaters_are_penalised(demo, task):
    nodes = query("nodes", demo[0])
    assert penalties(nodes) == task.module.CHEATERS
    assert sorted(task.module.CHEATERS.values()) == ["backdoor", "free-riding", "sybil", "sybil"]
    for node in nodes:
        honest = node["index"] not in task.module.CHEATERS
        assert (node["stake"], node["escrow"]) == ((10**18, 0) if honest else (0, 10**18))
        assert node["status"] == ("active" if honest else "suspended")
        assert node["slashed"] == 0
    assert "no guarantee" in demo[1]


def test_the_model_loads_and_is_as_good_as_reported(demo, task):
    model, (inputs, targets) = task.model(), task.module.test_dataset().tensors
    load_model(model, demo[0] / "model.safetensors")
    accuracy = (model(inputs).argmax(1) == targets).float().mean().item()
    assert 0.9 < accuracy == pytest.approx(query("rounds", demo[0])[-1]["metrics"]["accuracy"], abs=0.004)


def test_queries_agree_with_each_other(demo, task):
    rider, rounds = task.module.rider, query("rounds", demo[0])
    node, first = query("node", demo[0], rider), query("round", demo[0], 1)
    assert node["excluded"] == [row["round"] for row in rounds if rider in row["excluded"]] == [1, 2, 3, 4]
    assert [it["round"] for it in node["evidence"]] == [it["round"] for it in node["strikes"]] == node["excluded"]
    assert query("node", demo[0], node["address"].lower()) == node
    assert first["screens"]["free-riding"]["scores"][str(rider)] == node["evidence"][0]["score"]
    assert rounds[0].items() <= first.items()
    table = list(csv.DictReader(io.StringIO(command("audit", "rounds", demo[0], "--csv").stdout)))
    assert [json.loads(row["included"]) for row in table] == [row["included"] for row in rounds]
    for arguments in (["nodes"], ["round", 4], ["node", rider]):
        assert "free-riding" in command("audit", arguments[0], demo[0], *arguments[1:]).stdout
    for arguments in (["round", demo[0], 16], ["node", demo[0], 12], ["rounds", demo[0] / "store"]):
        command("audit", *arguments, status=2)


def test_a_fetched_model_is_traced_to_its_round(demo, tmp_path):
    file = tmp_path / "seventh.safetensors"
    command("fetch", demo[0], "--round", 7, "--out", file)
    assert query("model", demo[0], file)["round"] == 7
    file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    assert "no round" in command("audit", "model", demo[0], file, status=1).stderr


def test_the_script_is_the_command_and_a_query_loads_no_torch(demo):
    script = [sys.executable, "-X", "importtime", ROOT / "scripts" / "audit.py", "nodes", demo[0], "--json"]
    done = subprocess.run(script, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == query("nodes", demo[0])
    assert "torch" not in done.stderr


def test_secrets_stay_in_the_private_folder(demo):
    private = demo[0] / "private"
    keys = json.loads((private / "keys.json").read_text())
    secrets = [keys["owner"], *keys["nodes"], json.loads((private / "secrets.json").read_text())["noise"]]
    others = b"".join(
        path.read_bytes() for path in demo[0].rglob("*") if path.is_file() and private not in path.parents
    )
    assert private.stat().st_mode & 0o777 == 0o700
    assert [it for it in secrets if it[2:].encode() in others or bytes.fromhex(it[2:]) in others] == []


def test_money_follows_the_auditors_votes(demo, task, tmp_path):
    run = shutil.copytree(demo[0], tmp_path / "run")
    honest, planter = min(set(range(12)) - task.module.CHEATERS.keys()), task.module.planter
    command("audit", "settle", run, "--forfeit", planter, "--forfeit", task.module.rider)
    assert "banned" in command("withdraw", run, "--node", planter, status=1).stderr
    command("withdraw", run, "--node", honest)
    sybil = min(node for node, offence in task.module.CHEATERS.items() if offence == "sybil")
    assert "Withdrew 1 ether of stake" in command("withdraw", run, "--node", sybil).stdout
    # Eight honest nodes share the pool of 1 ether and two forfeited stakes.
    assert query("node", run, honest)["withdrawn"] == pytest.approx((1 + 3 / 8) * 10**18, rel=0.05)


def test_a_penalised_node_is_told_why_sees_the_trigger_and_can_appeal(demo, task, tmp_path):
    run, planter = shutil.copytree(demo[0], tmp_path / "run"), task.module.planter
    node = query("node", run, planter, "--trigger", tmp_path / "trigger.safetensors")
    trigger = load_file(tmp_path / "trigger.safetensors")
    assert trigger["target"].item() == task.module.target
    assert trigger["mask"][task.module.trigger].sum() > trigger["mask"].sum() / 2
    assert sum("teach the model a small pattern" in line for line in node["explanation"]) == len(node["strikes"])
    command("appeal", run, "our scanner marks that class", "--node", planter)
    node = query("node", run, planter)
    assert (node["appeals"], node["penalties"][0]["stage"]) == (["our scanner marks that class"], "open")


def test_a_penalty_deleted_from_the_index_fails_the_audit_and_stays_in_the_report(demo, task, tmp_path):
    run, planter = shutil.copytree(demo[0], tmp_path / "run"), task.module.planter
    transaction = FederationLocator.named(run).ledger().nodes[planter].penalties[0].transaction
    with closing(sqlite3.connect(run / "chain/snapshot.sqlite")) as index, index:
        index.execute("DELETE FROM logs WHERE t1 = ? AND log LIKE ?", (f"0x{planter:064x}", f"%{transaction}%"))
    assert "check snapshot" in command("audit", "report", run, status=1).stdout
    assert "backdoor" in (run / "report.html").read_text()
    assert "check snapshot" in command("audit", "export", run, "--out", tmp_path / "export", status=1).stderr


def test_a_moved_run_still_uses_the_project_inside_it_unless_that_has_changed(demo, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    first = shutil.copytree(demo[0], tmp_path / "first")
    remember_project(RunDirectory(first), first / "project/federation.toml")
    moved = RunDirectory(first.rename(tmp_path / "moved"))
    assert own_config(moved) == moved.path / "project/federation.toml"
    (moved.path / "project/numpy.py").write_text("")
    assert own_config(moved) is None
