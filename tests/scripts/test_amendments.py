"""Amending a deployment through the commands, with the real chain, server, nodes and auditor."""

import json
import os
import re
from pathlib import Path

import pytest

from fedledger.config.schema import Config
from fedledger.contracts import amendments
from fedledger.contracts.membership import accept_officials, admit_node
from fedledger.node.service import NodeService
from fedledger.protocol.round_record import UpdateStatus

from support.chain import AGGREGATOR, AUDITORS, NODES, OWNER, STAKE
from support.deployment import deployment
from support.projects import LINEAR, command, keystores, project

VALIDATION = """
def validation_dataset():
    return dataset(None)
"""
MENDED = LINEAR.replace("inputs[:, 0]", "inputs[:, 1]")
SITES = 'sites = [{ name = "north" }, { name = "south" }, { name = "east" }%s]\n'
DAY = 24 * 3600


class Operators:
    """Runs commands as each party, whose home is that of its service."""

    def __init__(self, running):
        self._running = running
        self._keys = {"owner": OWNER, "aggregator": AGGREGATOR, "auditor": AUDITORS[0]}
        self._keys |= {f"node-{index}": NODES[index] for index in range(4)}
        keystores(running.path, {f"{name}.json": key for name, key in self._keys.items()})
        (running.path / AUDITORS[0].address).mkdir()
        (running.path / "auditor.json.node").symlink_to(AUDITORS[0].address)
        self._homes = {name: running.path / name for name in self._keys if name.startswith("node")}
        self._homes["aggregator"] = Path(os.environ["XDG_STATE_HOME"], "fedledger")

    def __call__(self, party, name, *arguments, status=0):
        running = self._running
        options = ["--address", running.federation.address, "--key", running.path / f"{party}.json"]
        if name in ("accept", "amendment") and party in self._homes:
            options += ["--home", self._homes[party]]
        return command(*name.split(), running.rpc.url, *arguments, *options, status=status)

    def amend(self, config):
        return re.search("Proposed amendment (0x[0-9a-f]{64})", self("owner", "amend", config).stdout)[1]


def included(running):
    return [round.nodes(UpdateStatus.INCLUDED) for round in running.ledger.line]


def test_the_rate_and_the_code_change_one_site_joins_and_one_leaves_on_one_trail(tmp_path):
    with deployment(tmp_path, SITES % "" + "rounds = 4", LINEAR, VALIDATION) as running:
        as_party, watcher = Operators(running), running.watcher()
        running.aggregator.accept_more_rounds()
        running.train(1)
        settings = SITES % ', { name = "west" }' + "rounds = 4\ntraining = { learning_rate = 0.2 }"
        new = project(tmp_path / "new", settings, MENDED, VALIDATION)
        amendment = as_party.amend(new)

        shown = as_party("node-0", "amendment", new).stdout
        assert "training.learning_rate: 0.03 -> 0.2" in shown
        assert re.search(r"^\+.*inputs\[:, 1\]", shown, re.MULTILINE)
        assert "no code travels" in as_party("node-0", "accept", amendment, status=2).stderr
        assert "very same files" in as_party("node-0", "accept", amendment, running.config.path, status=2).stderr
        for party in ("node-0", "node-1", "auditor", "aggregator"):
            as_party(party, "accept", amendment, new)
        # Node 2 still has time to answer, and a restart is no answer.
        running.sites[2] = running.site(2)
        running.train(1)
        assert not running.ledger.amendments

        running.wait(DAY)
        running.train(1)
        admit_node(running.ledger, OWNER, NODES[3].address, index=3)
        running.sites.append(
            NodeService(Config.load(new), running.own_trail(), NODES[3], tmp_path / "node-3", None, True)
        )
        running.sites[3].step()
        # The first version is now only in what each party has kept.
        project(tmp_path, settings, MENDED, VALIDATION)
        running.train()
        assert included(running) == [[0, 1, 2], [0, 1, 2], [0, 1, 3], [0, 1, 3]]

        assert watcher.step()
        assert running.ledger.approvals[AUDITORS[0].address] == 4
        assert json.loads(as_party("auditor", "audit verify", "--json").stdout)["verified"]
        running.wait(DAY)
        assert "Withdrew 1 ether of stake and 0.166667 ether" in as_party("node-2", "withdraw").stdout
        assert [node.withdrawn_stake for node in running.ledger.nodes] == [0, 0, STAKE, 0]


@pytest.fixture
def small(tmp_path):
    with deployment(tmp_path, "nodes = 2\nrounds = 2", LINEAR, VALIDATION) as running:
        running.aggregator.accept_more_rounds()
        yield running


def test_an_auditor_without_the_new_version_waits_and_blames_nobody(small, tmp_path):
    as_party, watcher = Operators(small), small.watcher()
    small.train(1)
    new = project(tmp_path / "new", "nodes = 2\nrounds = 2", MENDED, VALIDATION)
    amendment = as_party.amend(new)
    for party in ("node-0", "node-1", "aggregator"):
        as_party(party, "accept", amendment, new)
    small.federation.send(AUDITORS[0], "answer", bytes.fromhex(amendment[2:]), True)
    for _ in range(2):
        small.train()
    for _ in range(2):
        assert not watcher.step()
        small.wait(DAY * 0.4)
    assert not watcher.step()
    assert small.ledger.tip == 2
    assert small.ledger.approvals[AUDITORS[0].address] == 1
    assert "fedledger keep" in as_party("auditor", "audit verify", status=3).stdout
    as_party("auditor", "keep", new)
    assert watcher.step()
    assert small.ledger.approvals[AUDITORS[0].address] == 2


def test_a_restart_accepts_an_extension_and_an_amendment_of_the_rounds_alone(small, tmp_path):
    as_party = Operators(small)
    small.train()
    as_party("owner", "extend", 1)
    small.train()
    assert small.ledger.finished

    def restart():
        small.sites = [small.site(index) for index in range(2)]
        for site in small.sites:
            site.step()
        small.watcher().step()
        small.aggregator.accept_more_rounds()
        for _ in range(2):
            small.train()

    restart()
    assert small.ledger.trained_rounds == 3
    as_party.amend(project(tmp_path / "new", "nodes = 2\nrounds = 4", LINEAR, VALIDATION))
    small.aggregator.ledger.refresh()
    restart()
    assert included(small) == [[0, 1]] * 4


def test_a_node_refuses_an_amendment_whose_deadline_on_chain_is_not_the_stated_one(small, tmp_path):
    as_party = Operators(small)
    new = project(tmp_path / "new", "nodes = 2\nrounds = 3", LINEAR, VALIDATION)
    as_party.amend(new)
    forged = small.ledger.proposal.changes.model_copy(update={"round_seconds": 2**31})
    proposal = amendments.propose(small.ledger, OWNER, forged, 0, None, 0)
    assert "other terms than it states" in as_party("node-0", "accept", proposal.id, new, status=2).stderr
    small.site(0).step()
    assert not small.ledger.proposal.accepted


def test_an_auditor_seated_after_an_amendment_replays_its_own_rounds_without_the_first_version(tmp_path):
    momentum = '\naggregation = { optimizer = "momentum" }'
    with deployment(tmp_path, f"nodes = 2\nrounds = 2{momentum}", LINEAR, VALIDATION) as running:
        as_party = Operators(running)
        running.aggregator.accept_more_rounds()
        running.watcher()
        running.train(1)
        new = project(tmp_path / "new", f"nodes = 2\nrounds = 2{momentum}", MENDED, VALIDATION)
        amendment = as_party.amend(new)
        for party in ("node-0", "node-1", "auditor", "aggregator"):
            as_party(party, "accept", amendment, new)
        running.train()
        running.federation.send(OWNER, "seatAuditor", 0, AUDITORS[1].address)
        for key in (*NODES[:2], AGGREGATOR):
            accept_officials(running.ledger, key)
        running.train()
        running.config = Config.load(new)
        assert running.watcher(AUDITORS[1]).step()
        assert running.ledger.approvals[AUDITORS[1].address] == 2
