"""Hidden updates between separate processes that only dial out."""

import subprocess
from contextlib import ExitStack

import pytest

from support.chain import AGGREGATOR, AUDITORS, NODES, OWNER
from support.projects import ENVIRONMENT, LINEAR, command, keystores, project, query


@pytest.mark.parametrize("hiding", ["masking", "homomorphic"])
def test_a_deployment_sums_hidden_updates_and_verifies(tmp_path, monkeypatch, hiding):
    config = project(tmp_path, f'nodes = 3\nrounds = 2\n[aggregation]\nhiding = "{hiding}"', LINEAR)
    officials = {"owner": OWNER, "aggregator": AGGREGATOR, "auditor": AUDITORS[0], "second": AUDITORS[1]}
    keystores(tmp_path, officials | dict(zip("abc", NODES, strict=False)))
    monkeypatch.chdir(tmp_path)
    with ExitStack() as running:

        def start(*arguments, **options):
            process = subprocess.Popen(["fedledger", *map(str, arguments)], env=ENVIRONMENT, text=True, **options)
            running.enter_context(process)
            running.callback(process.kill)
            return process

        url = (
            start("chain", "chain", "--owner", "owner", "--port", 0, stdout=subprocess.PIPE)
            .stdout.readline()
            .split()[-1]
        )
        monkeypatch.setitem(ENVIRONMENT, "FEDLEDGER_RPC", url)
        parties = "--aggregator", "aggregator", "--auditor", "auditor", "--auditor", "second"
        deployed = command("deploy", config, "--key", "owner", *parties, "--out", "run")
        monkeypatch.setitem(ENVIRONMENT, "FEDLEDGER_ADDRESS", deployed.stdout.strip())
        command("admit", "--key", "owner", *"abc")
        start("aggregator", config, "--key", "aggregator", "--folder", "run", "--port", 0)
        watching = start("audit", "watch", url, "--key", "auditor", "--config", config)
        nodes = [start("node", config, "--key", name) for name in "abc"]
        for process in (*nodes, watching):
            assert process.wait(200) == 0, process.args

        assert [row["included"] for row in query("rounds", url)] == [[0, 1, 2]] * 2
        assert query("verify", url, "--key", "auditor", "--config", config)["verified"]
        status = 0 if hiding == "masking" else 3
        second = command("audit", "verify", url, "--key", "second", "--config", config, status=status)
        assert ("needs the first auditor's sum keys" in second.stdout) == (hiding == "homomorphic")
        assert "a cheating node would not be seen" in (tmp_path / "report.html").read_text()
        # It lacks the homomorphic keys, so it does not vote, and that must not end its watch.
        command("audit", "watch", url, "--key", "second", "--config", config, "--report", "second.html")
        holders = [path.parents[1].name for path in tmp_path.rglob("*.sum-key")]
        assert holders == ["auditor.node"] * 2 * (hiding == "homomorphic")
