"""A finished run, broken on purpose, one way each."""

import json
import os
import random
import re
import shutil
import subprocess
import sys

import pytest

from fedledger.auditor import VerificationFailed, verify
from fedledger.contracts.federation import MODULES
from fedledger.lab import run_federation

from support.projects import DIGITS, ENVIRONMENT, VALIDATION, command, project

pytestmark = pytest.mark.xdist_group("tampering")

FROZEN = """
def model():
    return nn.Sequential(nn.Linear(64, 16).requires_grad_(False), nn.ReLU(), nn.Linear(16, 10))
"""


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    return run_federation(
        project(folder, "nodes = 2\nrounds = 2", DIGITS, VALIDATION, FROZEN), folder / "run", workers=1
    )


@pytest.fixture
def run(intact, tmp_path):
    return shutil.copytree(intact.folder, tmp_path / "run")


def fault(run, *options):
    said = command("audit", "verify", run, *options, status=1).stdout
    round, check = re.search(r"FAILED at round (\d+), check ([a-z-]+)", said).groups()
    return int(round), check


def test_any_change_to_any_stored_file_is_named(run):
    checks = {"update": "updates", "record.json": "record", "model.safetensors": "record", "workings.json": "screens"}
    checks |= {
        "aggregate.safetensors": "aggregate",
        "findings.safetensors": "screens",
        "agreement.json": "agreement",
        "frozen.safetensors": "first-model",
    }
    files, choose = sorted(path for path in (run / "store").rglob("*") if path.is_file()), random.Random(0)
    assert {path.name.split(".")[1] if path.suffix == ".update" else path.name for path in files} == checks.keys()
    for path in files:
        match = re.search(r"rounds/(\d+)", str(path))
        round = int(match[1]) if match else 0
        check = "first-model" if path.parent.name == "00000" else checks.get(path.name, "updates")
        data = path.read_bytes()
        place = choose.randrange(len(data))
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        assert fault(run) == (round, check), path
        path.unlink()
        assert fault(run) == (round, check), path
        path.write_bytes(data)
    assert verify(run).verified


def test_a_stray_file_is_named(run):
    (run / "store/rounds/00001/updates/7.update").write_bytes(b"")
    assert fault(run) == (1, "inventory")


def test_a_swapped_or_lost_final_model_is_named(run):
    (run / "model.safetensors").unlink()
    assert fault(run) == (2, "latest-model")
    command("fetch", run, "--round", 1, "--out", run / "model.safetensors")
    with pytest.raises(VerificationFailed, match="round 2, check latest-model"):
        verify(run)


def test_any_edit_of_the_journal_is_named(run):
    journal = run / "chain/journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    # The first block, the modules, the federation, the admission, the bond, two blocks a round, the approval.
    for number, round in enumerate([0, *[0] * len(MODULES), 0, 1, 1, 1, 1, 2, 2, 2]):
        edited = json.loads(lines[number])
        edited["time"] += 1
        journal.write_text(
            "".join([*lines[:number], json.dumps(edited, separators=(",", ":")) + "\n", *lines[number + 1 :]])
        )
        assert fault(run) == (round, "journal")
    opening = len(MODULES) + 4
    journal.write_text("".join(lines[:opening] + lines[opening + 1 :]))
    assert fault(run) == (1, "journal")
    journal.write_text("".join(lines) + "0")
    assert fault(run) == (2, "journal")
    journal.write_text("".join(lines[:-1]))
    assert fault(run) == (2, "head")


def test_a_damaged_snapshot_is_named_and_the_journal_rebuilds_it(run):
    (run / "chain/snapshot.sqlite").write_bytes(b"not a database")
    assert fault(run) == (0, "snapshot")
    assert "the journal rebuilds it" in command("audit", "rounds", run, status=1).stderr
    (run / "chain/snapshot.sqlite").unlink()
    assert verify(run).verified


def test_a_remembered_head_must_still_be_there(intact, run):
    assert "no earlier head" in command("audit", "verify", run).stdout
    assert verify(run, head=intact.verdict.head).head_given
    assert fault(run, "--head", "0x" + "ab" * 32) == (2, "head")


def test_another_task_is_refused(run, tmp_path):
    other = project(tmp_path, "nodes = 2\nrounds = 2", DIGITS, VALIDATION, FROZEN, "# one more line")
    assert fault(run, "--config", other) == (0, "task")
    assert "not the code" in command("run", other, "--out", run, status=2).stderr


def test_without_secrets_the_arithmetic_still_replays_and_loads_no_torch(run):
    shutil.rmtree(run / "private")
    elsewhere = os.environ | {"XDG_STATE_HOME": str(run.parent)}
    script = [sys.executable, "-X", "importtime", "-m", "fedledger.scripts.audit", "verify", run, "--json"]
    done = subprocess.run(script, capture_output=True, text=True, env=elsewhere)
    assert done.returncode == 3
    verdict = json.loads(done.stdout)
    assert not verdict["verified"]
    assert set(verdict["skipped"]) == {"task", "selection", "screens"}
    assert {"updates", "weights", "aggregate", "step"} <= set(verdict["passed"])
    assert "torch" not in done.stderr


def test_a_partly_checked_run_is_exported_with_its_skipped_checks(run, tmp_path):
    (run / "private/secrets.json").unlink()
    said = command("audit", "export", run, "--out", tmp_path / "export").stdout
    assert "skipped selection" in said
    assert "verified" not in said.lower()
    assert "skipped selection" in command("audit", "check", tmp_path / "export").stdout


def test_a_folder_from_someone_else_runs_none_of_its_code(run, tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    theirs = project(run / "project", "nodes = 2\nrounds = 2", f"open({str(ran)!r}, 'w')", DIGITS, VALIDATION, FROZEN)
    (run / "private/config-path").write_text(str(theirs))
    assert verify(run).verified
    monkeypatch.setitem(ENVIRONMENT, "XDG_STATE_HOME", str(tmp_path / "another user"))
    assert "give --config" in command("audit", "verify", run, status=3).stdout
    command("audit", "mend", run, "pruning", "--out", tmp_path / "mended", status=2)
    assert not ran.exists()


def test_a_report_that_cannot_be_made_replaces_the_old_one(run, tmp_path):
    assert "Verified" in (run / "report.html").read_text()
    broken = tmp_path / "federation.toml"
    broken.write_text("not a config")
    command("audit", "report", run, "--config", broken, status=2)
    assert "Verified" not in (run / "report.html").read_text()
