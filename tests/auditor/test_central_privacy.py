"""What is opened under central privacy: streaks of evidence, and counts of abstentions."""

from unittest.mock import patch

import pytest

from fedledger.aggregator.evidence import sealed_evidence
from fedledger.aggregator.round_computation import RoundComputation
from fedledger.aggregator.schemes.central_dp import CentralDpScheme
from fedledger.aggregator.screens.free_riding import FreeRiding
from fedledger.aggregator.screens.sybil.screen import Sybil
from fedledger.auditor import VerificationFailed
from fedledger.protocol.round_record import EvidenceKind as Kind
from fedledger.protocol.round_record import Pair, ScreenScores

from support.chain import AGGREGATOR
from support.deployment import TINY, deployment
from support.projects import command, project, query, run_here

CENTRAL = '[privacy]\nmode = "central"\nepsilon = 8.0'
NODE_0_ABSTAINS = """
def dataset(node):
    if node.index == 0 or (node.index == 1 and node.round == 2):
        raise OSError("no data")
    return [0]
"""


def clones(_, view):
    """What the screen finds where node 1 copies node 0."""
    copied = Pair(test=Kind.COPY, nodes=(0, 1), sketches=("0x" + "00" * 128,) * 2, difference=0)
    return ScreenScores(pairs=[copied] if {0, 1} <= set(view.updates.nodes) else [])


def test_a_streak_of_one_clone_does_not_penalise_the_other_or_fault_the_aggregator(tmp_path):
    with deployment(tmp_path, f"nodes = 4\nrounds = 4\n{CENTRAL}") as live, patch.object(Sybil, "measure", clones):
        live.train(2)
        live.train(1, sites=live.sites[1:])
        live.train()
        assert live.watcher().step()
        assert [node.status for node in live.ledger.nodes] == ["suspended", "active", "active", "active"]
        assert live.ledger.bonded


def test_scattered_evidence_that_is_opened_after_its_round_was_replayed_is_still_caught(tmp_path):
    def now_and_then(_, view):
        return ScreenScores(scores={} if view.round == 3 else {1: 0})

    with (
        deployment(tmp_path, f"nodes = 3\nrounds = 6\n{CENTRAL}") as live,
        patch.object(FreeRiding, "measure", now_and_then),
    ):
        live.train(5)
        watcher = live.watcher()
        watcher.step()
        aggregator = live.aggregator
        openings = [
            sealed_evidence(aggregator.verified_store, aggregator.computation_at(round), round).opening(0)
            for round in (1, 2, 4, 5)
        ]
        live.federation.send(AGGREGATOR, "reveal", 1, openings)
        watcher.step()
        assert live.ledger.tip == 4
        assert live.ledger.nodes[1].status == "active"


@pytest.mark.parametrize("penalties", ["true", "false"])
def test_abstaining_earns_nothing_unless_penalties_are_off(tmp_path, penalties):
    config = project(tmp_path, f"nodes = 4\nrounds = 2\n{CENTRAL}\npenalties = {penalties}", TINY, NODE_0_ABSTAINS)
    command("run", config, "--out", tmp_path / "run", "--workers", 1)
    assert [row["included"] for row in query("rounds", tmp_path / "run")] == [[0, 1, 2, 3]] * 2
    for node in range(4):
        command("withdraw", tmp_path / "run", "--node", node)
    paid = [query("node", tmp_path / "run", node)["withdrawn"] / 10**18 - 1 for node in range(4)]
    assert paid == pytest.approx([0, 0.2, 0.4, 0.4] if penalties == "true" else [0.25] * 4, abs=1e-3)


def test_an_invented_abstention_fails_the_audit(tmp_path):
    class ForgetsNode2(CentralDpScheme):
        def abstentions(self, history, round, entries, updated, state):
            return super().abstentions(history, round, entries, lambda: set(updated()) - {2}, state)

    class Cheating(RoundComputation):
        @property
        def scheme(self):
            return ForgetsNode2(self.agreement, self.defence)

    config = project(tmp_path, f"nodes = 3\nrounds = 1\n{CENTRAL}", TINY)
    with pytest.raises(VerificationFailed, match="other abstentions"):
        run_here(config, corrupt=lambda aggregator: aggregator.compute_with(Cheating))
