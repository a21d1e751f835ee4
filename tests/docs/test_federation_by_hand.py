"""The commands of `hardhat-free-chain.md`, as they stand there."""

import os
import re
import signal
import subprocess

from support.chain import free_port
from support.projects import ENVIRONMENT, ROOT


def test_the_manuals_federation_runs_and_verifies(tmp_path):
    manual = (ROOT / "hardhat-free-chain.md").read_text("utf-8").split("## Rebuild the contracts")[0]
    script = "\n".join(re.findall(r"```sh\n(.*?)```", manual, re.DOTALL))
    script = script.replace("8545", str(free_port())).replace("8600", str(free_port()))
    with (tmp_path / "log").open("w") as log:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=tmp_path, env=ENVIRONMENT, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = shell.wait(500)
        finally:
            # The shell leads a process group of its own, which holds only what it started.
            if shell.poll() != 0:
                os.killpg(shell.pid, signal.SIGKILL)
    said = (tmp_path / "log").read_text()
    assert status == 0, said
    assert "Verified: 5 rounds" in said
    assert "Skipped updates: needs an auditor's key" in said
    assert len(re.findall(r"^\d +0 1 2 +- +- +\d+", said, re.MULTILINE)) == 5
    assert "Withdrew 1 ether of stake and 0 ether of rewards" in said
    assert "Traceback" not in said
