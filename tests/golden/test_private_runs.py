"""Stored private runs of the present protocol version. Every check must still pass on them."""

import json
import tarfile
from pathlib import Path

import pytest

from support.projects import command


@pytest.mark.parametrize("name", ["central", "central-sparse", "local", "local-masking"])
def test_a_stored_private_run_verifies_with_no_check_skipped(tmp_path, name):
    with tarfile.open(Path(__file__).with_name("private_runs.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    run = tmp_path / name
    verdict = json.loads(command("audit", "verify", run, "--config", run / "project/federation.toml", "--json").stdout)
    assert {"aggregate", "step", "epsilon"} <= set(verdict["passed"])
    assert not verdict["skipped"]
