"""What a node checks for itself, since it trusts neither the owner nor the aggregator."""

import shutil
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from fedledger.aggregator import round_loop
from fedledger.auditor import VerificationFailed, verify
from fedledger.contracts import federation as client
from fedledger.contracts import selection
from fedledger.contracts.abi_types import ChainTerms
from fedledger.contracts.connection import Connection
from fedledger.contracts.embedded.chain import EmbeddedChain
from fedledger.contracts.embedded.rpc import Rpc
from fedledger.crypto.seeds import Secrets
from fedledger.errors import BadInput, Failure, Stalled
from fedledger.protocol.document import NO_HASH
from fedledger.transport import retry

from support.chain import AGGREGATOR, AUDITORS, NODES, OWNER
from support.deployment import deployment
from support.projects import LINEAR

LOCAL = '[privacy]\nmode = "local"\nepsilon = 8.0'


def audit(live):
    return verify(live.rpc.url, address=live.federation.address, key=AUDITORS[0], config=live.config.path)


def updates_held(live):
    return [
        node
        for node, submission in live.aggregator.inbox.submissions(live.ledger.open_round).items()
        if submission.update
    ]


def test_the_aggregators_secrets_have_no_say_in_who_is_drawn(tmp_path):
    with deployment(tmp_path, "nodes = 6\nnodes_per_round = 2\nrounds = 2") as live:
        ledger, terms = live.ledger, live.config.terms
        tries = [Secrets.generate().of_round(1, 0) for _ in range(33)]
        assert len({tuple(selection.draw(ledger, terms, 1, ledger.block, seeds)) for seeds in tries}) == 1
        live.train()
        assert audit(live).verified


def test_nodes_refuse_a_round_that_did_not_draw_them_and_the_audit_faults_it(tmp_path):
    with deployment(tmp_path, "nodes = 4\nnodes_per_round = 2\nrounds = 1") as live:
        ledger = live.ledger
        drawn = selection.draw(ledger, live.config.terms, 1, ledger.block, None)
        wanted = [node for node in range(4) if node not in drawn]
        live.federation.open_round(AGGREGATOR, 1, ledger.block, [NO_HASH] * 3, wanted)
        live.train(1)
        assert live.ledger.rounds[0].entries == []
        with pytest.raises(VerificationFailed, match="check selection"):
            audit(live)


def test_an_admission_just_before_round_1_opens_does_not_change_its_draw(tmp_path):
    with deployment(tmp_path, "nodes = 6\nnodes_per_round = 2\nrounds = 1", admitted=5) as live:
        basis, terms = live.ledger.block, live.config.terms
        drawn = selection.draw(live.ledger, terms, 1, basis, None)
        beacon = live.ledger.beacon(1, basis)
        live.federation.admit(OWNER, [NODES[5].address])
        live.federation.open_round(AGGREGATOR, 1, basis, [NO_HASH] * 3, drawn)
        assert live.ledger.beacon(1, basis) == beacon
        selection.require_drawn(live.ledger, terms, live.ledger.rounds[0])


def test_a_node_that_lost_its_folder_counts_every_round_that_selected_it(tmp_path):
    """The aggregator skips each round after it has the node's update, and then selects the node past its budget."""
    with deployment(tmp_path, f"nodes = 3\nrounds = 2\nquorum = 3\n{LOCAL}", LINEAR) as live:
        live.train(2, sites=live.sites[:1])
        assert [round.trained for round in live.ledger.line] == [False, False]
        shutil.rmtree(tmp_path / "node-0")
        restarted = live.site(0)
        live.federation.open_round(AGGREGATOR, 3, live.ledger.block, [NO_HASH] * 3, [0])
        with patch.object(selection, "require_drawn"):
            restarted.step()
        assert 0 in live.aggregator.inbox.submissions(live.ledger.open_round)
        assert updates_held(live) == []


def test_a_node_that_lost_its_folder_does_not_answer_the_open_round_again(tmp_path):
    with deployment(tmp_path, "nodes = 3\nrounds = 1") as live:
        live.federation.open_round(AGGREGATOR, 1, live.ledger.block, [NO_HASH] * 3, [0, 1, 2])
        live.site(0, folder="new folder").step()
        live.sites[1].step()
        assert updates_held(live) == [1]


def test_a_node_does_not_stake_on_other_terms_than_its_config_states(tmp_path):
    honest = ChainTerms.of
    never_repaid = patch.object(ChainTerms, "of", lambda agreement: honest(agreement)._replace(wait_seconds=2**31))
    with never_repaid, pytest.raises(BadInput, match="wait_seconds"), deployment(tmp_path, "nodes = 3\nrounds = 1"):
        pass


def test_a_node_does_not_stake_with_a_contract_that_runs_other_code(tmp_path):
    swapped = tuple("Penalties" if name == "Payouts" else name for name in client.MODULES)
    with (
        patch.object(client, "MODULES", swapped),
        pytest.raises(Failure, match="Payouts module is not fedledger's"),
        deployment(tmp_path, "nodes = 3\nrounds = 1"),
    ):
        pass


def test_skipped_rounds_never_finish_a_run_and_the_nodes_learn_why_it_stopped(tmp_path):
    with deployment(tmp_path, f"nodes = 3\nrounds = {round_loop.MAX_SKIPPED}") as live:
        with pytest.raises(Stalled):
            live.train(sites=[])
        assert not live.ledger.finished
        assert "no quorum" in live.ledger.halted
        live.sites[0].step()
        assert "the aggregator has stopped" in live.sites[0]._waiting_for
        live.train()
        assert live.ledger.halted is None
        assert live.ledger.trained_rounds == round_loop.MAX_SKIPPED
        assert audit(live).verified


@pytest.mark.parametrize(("rounds", "words"), [(0, "starting model"), (1, "after 1 of the 3 agreed rounds")])
def test_a_run_that_the_aggregator_ends_early_does_not_verify(tmp_path, rounds, words):
    with deployment(tmp_path, "nodes = 3\nrounds = 3") as live:
        if rounds:
            live.train(rounds)
        live.federation.send(AGGREGATOR, "finish")
        with pytest.raises(VerificationFailed, match=words):
            audit(live)


def test_the_same_transaction_gives_another_block_hash_each_time(tmp_path):
    """Otherwise the aggregator could try versions of its own transaction until the hash drew the nodes it wants."""
    EmbeddedChain.create(tmp_path / "first", [AGGREGATOR.address])
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    heads = set()
    for name in ("first", "second"):
        with EmbeddedChain.open(tmp_path / name) as chain:
            connection, pending = Connection(Rpc(chain)), chain.pending
            with patch.object(chain, "pending", partial(pending, chain.head.timestamp + 1)):
                connection.send(AGGREGATOR, {"to": AGGREGATOR.address})
            heads.add(connection.head())
    assert len(heads) == 2


def test_an_idle_node_makes_few_calls_in_a_day(tmp_path):
    with deployment(tmp_path, "nodes = 3\nrounds = 1") as live:
        site, clock, steps = live.sites[0], [0.0], 0
        site.step()
        live.rpc.calls.clear()
        site.step()
        calls_per_step = live.rpc.calls.total()
        with patch.object(
            retry,
            "time",
            SimpleNamespace(monotonic=lambda: clock[-1], sleep=lambda pause: clock.append(clock[-1] + pause)),
        ):
            site._poller.reset()
            while clock[-1] < 24 * 3600:
                site._poller.wait()
                steps += 1
        assert 0 < steps * calls_per_step < 25_000
