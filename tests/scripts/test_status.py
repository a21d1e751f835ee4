"""`status`: what it shows of a live federation and of a run's folder, and how little it loads."""

import json
import shutil
import socket
import subprocess
import sys
import tarfile
from datetime import UTC, datetime

import pytest

from fedledger.auditor.status import StatusKeeper, StatusReader
from fedledger.reporting.absence import Turnout
from fedledger.storage.run_directory import RunDirectory
from fedledger.storage.status_file import StatusFile

from support.chain import AGGREGATOR, AUDITORS, NODES
from support.deployment import TINY, deployment
from support.projects import ROOT, command, penalties, query

SITES = 'rounds = 3\nsites = [{ name = "a" }, { name = "b" }, { name = "c" }]\n[aggregation]\nrule = "mean"'
FAILS_AT_B = """
def train(model, dataset, node, honest=train):
    assert (node.index, node.round) != (1, 2)
    honest(model, dataset, node)
"""
WITHOUT_SLOW_IMPORTS = """
import sys
sys.modules |= dict.fromkeys(["web3", "eth_account", "numba", "torch"])
from fedledger.scripts.main import app
app()
"""


def test_each_reader_sees_the_reasons_that_it_may(tmp_path):
    with deployment(tmp_path, SITES, TINY, FAILS_AT_B) as live:
        readers = {name: StatusReader(live.target(key)) for name, key in zip("ab", NODES, strict=False)}
        readers["auditor"] = StatusReader(live.target(AUDITORS[0]))
        live.train(1)
        assert readers["a"].read().trained == 1
        live.train(1, sites=live.sites[:2])
        seen = {name: reader.read() for name, reader in readers.items()}
    _, b, c = seen["a"].sites
    assert seen["a"].phase == "training"
    assert c.name == "c"
    assert c.last_round == 1
    assert c.last_reason.turnout is Turnout.MISSING
    assert b.last_round == 2
    assert abs((datetime.now(UTC) - b.last_heard).total_seconds()) < 300
    assert b.last_reason.source == ""
    assert seen["b"].sites[1].last_reason.source == "task-raised"
    assert seen["auditor"].sites[1].last_reason.source == "task-raised"


def test_a_status_says_when_it_is_no_longer_kept(tmp_path):
    with deployment(tmp_path, SITES) as live:
        with StatusKeeper(StatusReader(live.target(AUDITORS[0])), StatusFile(live.folder.status)).running():
            live.train(1)
        shown = command("status", live.folder.path)
        public = command("status", live.rpc.url, "--address", live.federation.address, "--json")
    assert "1 of 3 done" in shown.stdout
    assert "the aggregator is not running" in shown.stderr
    assert [site["name"] for site in json.loads(public.stdout)["sites"]] == [None, None, None]


@pytest.mark.xdist_group("demo")
def test_a_finished_runs_status_needs_none_of_the_slow_libraries(demo):
    arguments = [sys.executable, "-c", WITHOUT_SLOW_IMPORTS, "status", demo[0], "--follow", "--json"]
    status = json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)
    assert status["phase"] == "finished"
    suspended = {site["index"] for site in status["sites"] if site["state"] == "suspended"}
    assert suspended == set(penalties(query("nodes", demo[0])))


@pytest.mark.xdist_group("demo")
def test_a_saved_status_is_not_shown_once_the_chain_has_changed(demo, tmp_path):
    run = shutil.copytree(demo[0], tmp_path / "run")
    saved = json.loads(command("status", run, "--json").stdout)
    honest = next(site["index"] for site in saved["sites"] if site["state"] == "active")
    command("withdraw", run, "--node", honest)
    assert json.loads(command("status", run, "--json").stdout)["sites"][honest]["state"] == "left"
    RunDirectory(run).status.write_text("cut short")
    assert json.loads(command("status", run, "--json").stdout)["metrics"] == saved["metrics"]


def test_an_aggregator_that_hangs_does_not_hold_up_the_status(tmp_path, monkeypatch):
    monkeypatch.setattr("fedledger.auditor.status._AGGREGATOR_SECONDS", 0.1)
    with deployment(tmp_path, SITES) as live, socket.create_server(("127.0.0.1", 0)) as silent:
        live.train(1)
        live.federation.send(AGGREGATOR, "announce", f"http://127.0.0.1:{silent.getsockname()[1]}")
        status = StatusReader(live.target(NODES[0]), names="abc").read()
    assert status.trained == 1
    assert status.sites[2].name == "c"
    assert "the aggregator has not answered" in status.warning


def test_a_run_of_the_first_release_has_a_status_and_is_left_as_it_is(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/protocol-1/runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for deployed in tmp_path.glob("*/deployment.json"):
        status = json.loads(command("status", deployed.parent, "--json").stdout)
        assert status["trained"] == sum(not row["overturned"] for row in query("rounds", deployed.parent))
        assert not RunDirectory(deployed.parent).status.exists()
