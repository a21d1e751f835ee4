"""The commands that amend, stop and choose, on a small run and on ones with ten times the nodes or the rounds.

    python benchmarks/amendments.py

It prints seconds of CPU, each from one call. `accept` and `decline` reach the run's chain by its URL, as a node does.
"""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from eth_account import Account

from fedledger.contracts.embedded.chain import EmbeddedChain
from fedledger.contracts.embedded.rpc import Rpc
from fedledger.simulation.keyring import Keyring
from fedledger.storage.run_directory import RunDirectory
from fedledger.transport.http_server import Listener, serve

SIZES = ((3, 10), (30, 10), (3, 100))
TASK = Path(__file__).parent / "faults/task.py"
CONFIG = """task = "task.py"
nodes = {}
rounds = {}
training = {{ learning_rate = {} }}
aggregation = {{ rule = "mean" }}
site_audits = {{ enabled = false }}
[stopping]
"""


def measure(folder, nodes, rounds):
    config, run, seconds = folder / "federation.toml", RunDirectory(folder / "run"), {}

    def call(label, *arguments):
        before = sum(os.times()[2:4])
        done = subprocess.run(["fedledger", *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        seconds[label] = sum(os.times()[2:4]) - before
        return done.stdout

    (folder / "task.py").write_text(TASK.read_text())
    config.write_text(CONFIG.format(nodes, rounds, 0.03))
    call("run", "run", config, "--out", run.path, "--workers", 1)
    call("fetch --best", "fetch", run.path, "--best", "--out", folder / "best")
    call("keep", "keep", run.path, config)
    config.write_text(CONFIG.format(nodes, rounds + 5, 0.1))
    call("amend, under run", "amend", run.path, config)
    call("stop", "stop", run.path)
    call("extend, under run", "extend", run.path, 5)

    keys = Keyring.of(run)
    for name, key in (("owner", keys.owner), ("node", keys.nodes[0]), ("auditor", keys.auditor)):
        (folder / name).write_text(json.dumps(Account.encrypt(key, "benchmark", kdf="pbkdf2", iterations=1)))
    config.write_text(CONFIG.format(nodes, rounds + 5, 0.2))
    with EmbeddedChain.open(run.chain) as chain, serve(Rpc(chain).app(), Listener()) as url:
        os.environ["FEDLEDGER_ADDRESS"] = run.deployment().address
        told = call("amend", "amend", url, config, "--key", folder / "owner", "--folder", run.path)
        amendment = re.search("Proposed amendment (0x[0-9a-f]+)", told)[1]
        call("amendment", "amendment", url, config, "--key", folder / "node")
        call("decline", "decline", url, amendment, "--key", folder / "node")
        call("accept, a node", "accept", url, amendment, config, "--key", folder / "node")
        call("accept, an official", "accept", url, amendment, config, "--key", folder / "auditor", "--folder", run.path)
    del seconds["run"]
    return seconds


def main():
    columns = []
    for nodes, rounds in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(XDG_STATE_HOME=f"{folder}/state", FEDLEDGER_PASSWORD="benchmark")
            columns.append(measure(Path(folder), nodes, rounds))
    print("| Command |", " | ".join(f"{nodes} nodes, {rounds} rounds" for nodes, rounds in SIZES), "|")
    for label in columns[0]:
        print(f"| {label} |", " | ".join(f"{column[label]:.1f}" for column in columns), "|")


if __name__ == "__main__":
    main()
