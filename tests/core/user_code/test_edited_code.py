"""A helper that is edited between rounds."""

import sys

import pytest

from fedledger.errors import Failure

from support.projects import LINEAR, command, project, run_here

EDITS_ITS_HELPER = """
import sys
from pathlib import Path

LIBRARY = Path(__file__).parent / "library"
sys.path.insert(0, str(LIBRARY))
import step_size

def train(model, dataset, node):
    model.weight.data += step_size.SIZE * torch.randn(2, 4)
    if node.round == 2:
        (LIBRARY / "step_size.py").write_text("SIZE = 100")
"""


def test_the_run_verifies_only_once_the_helper_is_restored(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = project(tmp_path, "nodes = 2\nrounds = 2", LINEAR, EDITS_ITS_HELPER)
    helper = tmp_path / "library/step_size.py"
    helper.parent.mkdir()
    helper.write_text("SIZE = 0.01")
    with pytest.raises(Failure, match="not the code this federation agreed on"):
        run_here(config)
    helper.write_text("SIZE = 0.01")
    command("audit", "verify", tmp_path / "run", "--config", config)
