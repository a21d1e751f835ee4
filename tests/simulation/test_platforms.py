"""The paths that other systems take, run on this one."""

import os
import subprocess
import sys

from fedledger.lab import run_federation
from fedledger.simulation.backends import fork_server
from fedledger.storage import atomic

from support.projects import ENVIRONMENT, LINEAR, project

NOT_A_FORK = """
import sys

def train(model, dataset, node):
    assert "import run_child" in sys.orig_argv[-1]
    model.weight.data += 0.01 * torch.randn(2, 4)
"""
SIGNS = """
import sys
{}
from eth_account import Account
from fedledger.crypto.eip712 import Message, address_for

key, message = Account.from_key(b"k" * 32), Message(b"m" * 32)
signature = message.sign(key)
print(signature.hex(), message.signer(signature) == address_for(key.key) == key.address)
"""


def test_workers_start_as_new_interpreters_where_a_fork_is_unsafe(tmp_path, monkeypatch):
    monkeypatch.setattr(fork_server, "FORKS", False)
    run = run_federation(project(tmp_path, "nodes = 2\nrounds = 1", LINEAR, NOT_A_FORK), tmp_path / "run", workers=1)
    assert run.verdict.verified
    assert run.rounds[0]["missing"] == []


def test_a_write_opens_no_folder_on_windows(tmp_path, monkeypatch):
    def open_a_file(path, *arguments, real=os.open):
        if os.path.isdir(path):
            raise PermissionError(13, "Permission denied")
        return real(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(os, "open", open_a_file)
        atomic.write_durably(tmp_path / "new/file", b"kept")
    assert (tmp_path / "new/file").read_bytes() == b"kept"


def test_signatures_are_the_same_without_coincurve():
    usual, without = (
        subprocess.check_output([sys.executable, "-c", SIGNS.format(line)], env=ENVIRONMENT, text=True)
        for line in ("", 'sys.modules["coincurve"] = None')
    )
    assert usual == without
    assert usual.split()[1] == "True"
