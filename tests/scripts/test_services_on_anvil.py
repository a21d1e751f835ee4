"""A deployment on anvil: an aggregator that cheats, an auditor that watches, a node with a receipt, and recovery."""

import subprocess
import sys
from contextlib import ExitStack

from support.chain import AGGREGATOR, AUDITORS, NODES, OWNER, SUCCESSOR, WINDOW, anvil
from support.projects import ENVIRONMENT, LINEAR, command, keystores, project, query

# `fedledger aggregator`, with one attribute changed before the first round.
CHEATING = """
from fedledger.aggregator import service
from fedledger.lab.attacks.aggregators import OffByOne, corruption
from fedledger.scripts.main import app

def run_out(aggregator):
    aggregator.ledger.federation.connection.request("evm_increaseTime", 3600)

def run_rounds(aggregator, progress):
    {}
    honest(aggregator, progress)

honest, service.run_rounds = service.run_rounds, run_rounds
app()
"""
OFF_BY_ONE = "corruption(OffByOne, 2)(aggregator)"
LOSES_NODE_0 = (
    "close = aggregator.inbox.close; "
    "aggregator.await_submissions = lambda it, wait=aggregator.await_submissions: wait(it) or run_out(aggregator); "
    "aggregator.inbox.close = lambda it: {n: a for n, a in close(it).items() if n or len(aggregator.ledger.line) < 2}"
)


def test_cheats_are_caught_live_and_the_run_verifies(tmp_path, monkeypatch):
    config = project(tmp_path, f"nodes = 2\nrounds = 3\n[money]\nchallenge_seconds = {WINDOW}", LINEAR)
    keys = {
        "owner": OWNER,
        "first": AGGREGATOR,
        "second": SUCCESSOR,
        "auditor": AUDITORS[0],
        "a": NODES[0],
        "b": NODES[1],
    }
    keystores(tmp_path, keys)
    monkeypatch.chdir(tmp_path)
    with anvil() as network, ExitStack() as running:
        url = network.url
        monkeypatch.setitem(ENVIRONMENT, "FEDLEDGER_RPC", url)
        deployed = command(
            "deploy", config, "--key", "owner", "--aggregator", "first", "--auditor", "auditor", "--out", "run"
        )
        monkeypatch.setitem(ENVIRONMENT, "FEDLEDGER_ADDRESS", deployed.stdout.strip())
        command("admit", "--key", "owner", "a", "b")

        def start(*arguments, cheat=None):
            program = [sys.executable, "-c", CHEATING.format(cheat)] if cheat else ["fedledger"]
            process = running.enter_context(subprocess.Popen([*program, *map(str, arguments)], env=ENVIRONMENT))
            running.callback(process.kill)
            return process

        def aggregator(key, cheat=None):
            return start("aggregator", config, "--key", key, "--folder", "run", "--port", 0, cheat=cheat)

        def nodes():
            for node in [start("node", config, "--key", name, "--accept-auditors") for name in "ab"]:
                assert node.wait(200) == 0

        cheating, watching = (
            aggregator("first", OFF_BY_ONE),
            start("audit", "watch", url, "--key", "auditor", "--config", config),
        )
        training = [start("node", config, "--key", name) for name in "ab"]
        assert cheating.wait(200) == 1
        assert query("round", url, 2)["overturned_by"] == AUDITORS[0].address
        for process in (watching, *training):
            process.kill()
            process.wait()

        command("admit", "--key", "owner", "--role", "aggregator", "second")
        cheating = aggregator("second", LOSES_NODE_0)
        nodes()
        last = query("rounds", url)[-1]
        assert last["missing"] == [0]
        assert "by a proof" in command("audit", "dispute", url, last["round"], "--key", "a").stdout
        assert cheating.wait(60) == 1

        aggregator("second")
        nodes()
        command("audit", "watch", url, "--key", "auditor", "--config", config)
        verdict = query("verify", url, "--key", "auditor", "--config", config)
        assert verdict["verified"]
        assert verdict["rounds"] == 3
        network.wait(WINDOW)
        assert "Collected 2.6 ether" in command("withdraw", url, "--key", "a").stdout
        command("withdraw", url, "--key", "b")
        # Their stakes, two half bonds, and the owner's pool of 1 ether.
        assert sum(query("node", url, node)["withdrawn"] for node in (0, 1)) == 8 * 10**18
        assert "Collected 5 ether" in command("withdraw", url, "--key", "second").stdout
