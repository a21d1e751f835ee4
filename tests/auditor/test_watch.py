"""`audit watch` blames only what the aggregator signed. FEDLEDGER_ROUNDS sets the length of the run through proxies."""

import os
from unittest.mock import Mock, patch

import pytest

from fedledger.aggregator.screens.free_riding import FreeRiding
from fedledger.auditor import verify, watch
from fedledger.contracts import pruning
from fedledger.contracts.federation import calldata
from fedledger.lab.attacks.aggregators import OffByOne, corruption
from fedledger.protocol.model_file import pack
from fedledger.protocol.round_record import ScreenScores
from fedledger.transport.http_client import AggregatorClient

from support.chain import AGGREGATOR, AUDITORS, STRANGER
from support.deployment import deployment

DAY = 24 * 3600
ROUNDS = int(os.environ.get("FEDLEDGER_ROUNDS", 12))


def objections(ledger):
    return [round.number for round in ledger.rounds if round.impeached_by or round.unavailable_to or round.void]


def test_honest_rounds_bring_no_dispute_though_a_tenth_of_all_replies_fail(tmp_path):
    with deployment(tmp_path, f"nodes = 3\nrounds = {ROUNDS}") as live:
        live.rpc.share = live.http.share = 0.1
        watcher = live.watcher()
        while not live.ledger.finished:
            live.train(1, attempts=30)
            watcher.step()
        assert any(watcher.step() for _ in range(30))
        ledger = live.ledger
        print(f"{ROUNDS} rounds; spoilt replies:", dict(live.rpc.faults + live.http.faults))
        assert objections(ledger) == []
        assert ledger.approvals[AUDITORS[0].address] == ROUNDS
        assert ledger.bonded
        assert [len(node.standing_turns) for node in ledger.nodes] == [ROUNDS] * 3
        assert len(live.rpc.faults + live.http.faults) >= 15


@pytest.mark.parametrize("status", [None, 403, 404, 503, "html"])
def test_a_cheating_aggregator_is_overturned_whatever_status_it_hides_behind(tmp_path, status):
    with deployment(tmp_path, "nodes = 3\nrounds = 3") as live:
        corruption(OffByOne, 2)(live.aggregator)
        live.train()
        live.rpc.share = live.http.share = 0.1
        if status:
            live.http.statuses = {"rounds/00002/updates": status}
        watcher = live.watcher()
        for _ in range(3):
            watcher.step()
        if status:
            assert objections(live.ledger) == []
        live.wait(DAY * 0.6)
        for _ in range(3):
            watcher.step()
        assert live.ledger.tip == 1
        # Only what the aggregator signed costs its bond.
        assert live.ledger.bonded == bool(status)


def test_an_aggregator_that_serves_nothing_at_all_is_overturned(tmp_path):
    with deployment(tmp_path, "nodes = 3\nrounds = 1") as live:
        live.train()
        live.http.statuses = {".": 502}
        watcher = live.watcher()
        watcher.step()
        live.wait(DAY * 0.6)
        watcher.step()
        assert live.ledger.rounds[0].void


def test_an_outage_that_ends_in_time_costs_nothing(tmp_path):
    with deployment(tmp_path, "nodes = 3\nrounds = 2") as live:
        live.train()
        live.wait(DAY * 0.6)
        live.http.statuses = {"rounds/00002": 404}
        watcher = live.watcher()
        watcher.step()
        live.wait(DAY * 0.1)
        watcher.step()
        live.http.statuses = {}
        assert watcher.step()
        assert objections(live.ledger) == []


def test_a_file_that_arrives_altered_is_asked_for_again(tmp_path):
    with deployment(tmp_path, "nodes = 3\nrounds = 1") as live:
        live.train()
        name, store = "rounds/00001/updates/0.update", live.folder.store
        true = store.read(name)
        store.write(name, true[:-1] + bytes([true[-1] ^ 1]))
        watcher = live.watcher()
        assert not watcher.step()
        store.write(name, true)
        assert watcher.step()
        assert objections(live.ledger) == []


def test_empty_replies_for_logs_are_not_believed(tmp_path):
    with deployment(tmp_path, "nodes = 3\nrounds = 2") as live:
        watcher = live.watcher()
        live.train(1)
        live.rpc.script = lambda call: "empty logs" if call["method"] == "eth_getLogs" else None
        assert not watcher.step()
        live.rpc.script = None
        live.train()
        assert watcher.step()
        assert [round.number for round in watcher.ledger.line] == [1, 2]


def test_a_back_end_that_contradicts_itself_is_no_fault_of_the_aggregator(tmp_path):
    def no_digest(call):
        asked = call["method"] == "eth_call" and call["params"][0]["data"].startswith(selector)
        return {"result": "0x" + "00" * 32} if asked else None

    selector = "0x" + calldata("digests", [1])[:4].hex()
    with deployment(tmp_path, "nodes = 3\nrounds = 1") as live:
        live.train()
        watcher = live.watcher()
        live.rpc.script = no_digest
        assert not watcher.step()
        live.rpc.script = None
        assert watcher.step()
        assert objections(live.ledger) == []


def test_scores_in_pruned_rounds_are_never_confirmed(tmp_path):
    with deployment(tmp_path, "nodes = 3\nrounds = 5") as live:
        with patch.object(FreeRiding, "measure", return_value=ScreenScores(scores={1: 0})):
            live.train(4)
        live.train()
        assert live.ledger.nodes[1].place == "escrow"
        live.wait(DAY)
        with patch.object(pruning, "REMEMBERED_TURNS", 0):
            pruning.prune(live.ledger, live.folder, AGGREGATOR)
            assert live.watcher().step()
            verdict = verify(live.rpc.url, address=live.federation.address, key=AUDITORS[0], config=live.config.path)
        assert live.ledger.nodes[1].penalties[0].ballots == {}
        assert live.ledger.approvals[AUDITORS[0].address] == 0
        assert verdict.unreplayed == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("trick", ["unusable address", "junk marker", "junk list", "replay raises"])
def test_nothing_that_the_aggregator_serves_ends_the_watch(tmp_path, monkeypatch, trick):
    with deployment(tmp_path, "nodes = 3\nrounds = 1") as live:
        live.train()
        if trick == "unusable address":
            live.federation.send(AGGREGATOR, "announce", "ftp://127.0.0.1")
        elif trick == "junk marker":
            signature = live.federation.domain.statement(1, "pruned", b"junk").sign(AGGREGATOR)
            marker = pack({"round": (1).to_bytes(2), "state": b"junk", "signature": signature})
            live.folder.store.write("pruned.safetensors", marker)
        elif trick == "junk list":
            monkeypatch.setattr(AggregatorClient, "_json", lambda *_: 5)
        else:
            monkeypatch.setattr(FreeRiding, "measure", Mock(side_effect=TypeError("crafted findings")))
        watcher = live.watcher()
        assert not watcher.step()
        live.wait(DAY * 0.6)
        watcher.step()
        assert live.ledger.tip == 0
        assert live.ledger.bonded


def test_an_auditor_that_runs_out_of_memory_objects_to_nothing(tmp_path, monkeypatch):
    with deployment(tmp_path, "nodes = 3\nrounds = 1") as live:
        live.train()
        monkeypatch.setattr(FreeRiding, "measure", Mock(side_effect=MemoryError))
        watcher = live.watcher()
        for _ in range(2):
            assert not watcher.step()
            live.wait(DAY * 0.4)
        assert not watcher.step()
        assert objections(live.ledger) == []


def test_moving_its_address_wins_the_aggregator_no_time(tmp_path):
    with deployment(tmp_path, "nodes = 3\nrounds = 2") as live:
        live.train()
        watcher = live.watcher()
        for turn in range(4):
            live.http.statuses = {"rounds/00001" if turn == 0 else "rounds/00002": 404}
            live.federation.send(AGGREGATOR, "announce", live.http.url + "/" * (turn % 2))
            watcher.step()
            live.wait(DAY * 0.2)
        assert live.ledger.tip == 1


def test_an_auditor_whose_colleague_was_quicker_watches_on(tmp_path):
    with deployment(tmp_path, "nodes = 3\nrounds = 2") as live:
        corruption(OffByOne, 2)(live.aggregator)
        live.train()
        watcher, honest = live.watcher(), watch.object_to

        def after_a_colleague(verified_store, key, fault):
            honest(verified_store, STRANGER, fault)
            return honest(verified_store, key, fault)

        with patch.object(watch, "object_to", after_a_colleague):
            assert not watcher.step()
        assert live.ledger.rounds[1].overturned_by == STRANGER.address
