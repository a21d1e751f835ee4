"""The aggregator's server, with a round open."""

import os
import socket
import time
from types import SimpleNamespace
from unittest.mock import patch

import httpx
import numpy as np
import pytest

from fedledger.aggregator.api import auth
from fedledger.aggregator.api.server import Server
from fedledger.aggregator.api.uploads import Uploads
from fedledger.aggregator.deployment import FederationDeployer
from fedledger.aggregator.round_loop import Aggregator
from fedledger.config.schema import Config
from fedledger.contracts.abi_types import Status
from fedledger.contracts.connection import Connection
from fedledger.contracts.embedded.chain import EmbeddedChain
from fedledger.contracts.embedded.rpc import Rpc
from fedledger.contracts.ledger import Ledger
from fedledger.errors import BadInput, Corrupted, Denied, NotWanted, Unreachable
from fedledger.node.outbox import Outbox
from fedledger.node.participant import Participant
from fedledger.node.service import NodeService
from fedledger.protocol.document import sha256, to_hex
from fedledger.protocol.submission import Slot, Submission
from fedledger.protocol.update import Update
from fedledger.protocol.versions import PROTOCOL
from fedledger.reporting.progress import silent
from fedledger.storage.run_directory import RunDirectory
from fedledger.storage.store import NotStored
from fedledger.training.evaluation import Evaluator
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer
from fedledger.transport import http_client as client_module
from fedledger.transport.http_client import AggregatorClient
from fedledger.transport.http_server import Listener, serve

from support.chain import AGGREGATOR, AUDITORS, EVERYONE, NODES, OWNER, STRANGER
from support.projects import project


@pytest.fixture
def live(tmp_path):
    task, folder = Task(Config.load(project(tmp_path, "nodes = 3\nrounds = 1"))), RunDirectory(tmp_path / "run")
    EmbeddedChain.create(tmp_path / "chain", EVERYONE)
    with folder.claim(), EmbeddedChain.open(tmp_path / "chain") as chain:
        federation = FederationDeployer(task).deploy(
            Connection(Rpc(chain)), folder, OWNER, AGGREGATOR.address, [AUDITORS[0].address]
        )
        federation.admit(OWNER, [node.address for node in NODES[:3]], staked=True)
        aggregator = Aggregator(task, Ledger(federation), folder, AGGREGATOR)
        aggregator.post_bond()
        federation.open_round(
            AGGREGATOR,
            1,
            aggregator.ledger.block,
            aggregator._new_seeds(1, aggregator.ledger.block).hashes(PROTOCOL),
            [0, 1, 2],
        )
        aggregator.ledger.refresh()
        layout = aggregator.verified_store.agreement.layout

        def submission(node):
            update = Update.quantise(layout, np.random.default_rng(node).normal(size=layout.size))
            return Submission.sign(layout, Slot(federation.domain, 1, node), update, NODES[node])

        def client(key):
            return AggregatorClient(url, federation.domain, key)

        with serve(Server(aggregator).app(), Listener()) as url:
            yield SimpleNamespace(**locals())


def test_each_role_reads_only_its_own(live):
    clients = [live.client(key) for key in NODES[:3]]
    for node, client in enumerate(clients):
        client.upload(1, live.submission(node).encode())
    live.aggregator.run(lambda round: None, silent)
    member, auditor = clients[0], live.client(AUDITORS[0])
    assert member.read("rounds/00001/model.safetensors") == live.folder.model.read_bytes()
    assert auditor.seeds(1).hashes(PROTOCOL) == live.aggregator.ledger.rounds[0].seeds
    for name in ("rounds/00001/updates/1.update", "rounds/00001/workings.json"):
        assert auditor.read(name)
        with pytest.raises(Denied, match="only the aggregator and the auditors"):
            member.read(name)
    for forbidden in (lambda: member.seeds(1), member.names, lambda: live.client(STRANGER).read("agreement.json")):
        with pytest.raises(Denied):
            forbidden()
    with pytest.raises(NotStored):
        auditor.read("private/secrets.json")


def test_a_request_works_once_for_its_own_path_and_time(live):
    def headers(path, when):
        signature = live.federation.domain.request(f"GET {path}", when, bytes(32)).sign(NODES[0])
        return {"Authorization": f"Fedledger {when} {to_hex(bytes(32))} {to_hex(signature)}"}

    path, now = "/store/agreement.json", int(time.time())
    attempts = [{}, headers(path, now - 400), headers("/names", now), headers(path, now), headers(path, now)]
    assert [httpx.get(live.url + path, headers=it).status_code for it in attempts] == [401, 401, 403, 200, 401]


def test_bad_uploads_are_refused_and_a_good_one_gets_its_receipt_again(live):
    client, submission = live.client(NODES[0]), live.submission(0)
    data = submission.encode()
    for round, bad, cause in [
        (1, data + bytes(2**20 + 1), "limit"),
        (1, data[:-1], "bytes long"),
        (2, data, "not open"),
    ]:
        with pytest.raises(Denied, match=cause):
            client.upload(round, bad)
    with pytest.raises(Denied, match="not what node 0 signed"):
        client.upload(1, live.submission(1).encode())
    assert not client.has_answer(1)
    receipt = client.upload(1, data)
    assert live.folder.store.read("rounds/00001/updates/0.update") == data
    assert live.federation.domain.receipt(1, 0, submission.root).signer(receipt) == AGGREGATOR.address
    assert client.upload(1, data) == receipt


def test_a_second_signed_update_is_refused_and_reported(live):
    for node in range(3):
        live.client(NODES[node]).upload(1, live.submission(node).encode())
    with pytest.raises(Denied, match="another update"):
        live.client(NODES[2]).upload(1, live.submission(2).encode())
    live.aggregator.run(lambda round: None, silent)
    assert [[it.offence for it in node.penalties] for node in live.aggregator.ledger.nodes] == [[], [], ["protocol"]]


def test_a_restarted_node_sends_the_update_that_it_signed(live):
    def restarted():
        outbox = Outbox(live.tmp_path / "outbox", live.federation.domain, live.layout)
        return (
            Participant(live.task, live.aggregator.verified_store, outbox).submission(NODES[0], 0, None, 1).submission
        )

    first = restarted()
    assert first.update is not None
    assert restarted().encode() == first.encode()


def test_a_client_refuses_plain_http_off_loopback(live):
    with pytest.raises(BadInput, match="TLS"):
        AggregatorClient("http://aggregator.invalid", live.federation.domain, NODES[0])


def test_no_receipt_is_signed_once_the_round_is_closed_even_after_a_restart(live):
    live.aggregator.inbox.close(live.aggregator.ledger.open_round)
    restarted = Aggregator(live.task, live.aggregator.ledger, live.folder, AGGREGATOR)
    with pytest.raises(NotWanted):
        restarted.inbox.accept(1, restarted.ledger.nodes[0], live.submission(0).encode())


def test_a_late_commitment_makes_the_round_be_computed_again(live):
    def commit_another_update(*arguments):
        del live.federation.finalise
        live.federation.send(NODES[2], "commit", 1, bytes(32))
        live.chain._clock_offset += 3600
        live.federation.finalise(*arguments)

    for node in range(3):
        live.client(NODES[node]).upload(1, live.submission(node).encode())
    live.federation.finalise = commit_another_update
    live.aggregator.run(lambda round: None, silent)
    assert [entry.part.name for entry in live.aggregator.ledger.line[0].entries] == ["INCLUDED", "INCLUDED", "MISSING"]


def test_a_node_refuses_a_model_that_is_not_the_one_on_chain(live):
    """The aggregator serves this node another model than the others."""
    name = "rounds/00000/model.safetensors"
    live.folder.store.write(name, live.folder.store.read(name)[:-4] + bytes(4))
    live.federation.send(AGGREGATOR, "announce", live.url)
    with patch.object(NodeService, "_first_remembered_round", return_value=1):
        site = NodeService(
            live.task.config, Ledger(live.federation), NODES[0], live.tmp_path / "node", None, relay=True
        )
    with patch.object(Trainer, "train") as train, pytest.raises(Corrupted):
        site._step()
    assert not train.called
    assert not live.client(NODES[0]).has_answer(1)


def signed(live, key, line, skew=0):
    now, nonce = int(time.time()) + skew, os.urandom(32)
    signature = live.federation.domain.request(line, now, nonce).sign(key)
    return {"Authorization": f"Fedledger {now} {to_hex(nonce)} {to_hex(signature)}"}


def test_after_a_restart_a_slow_clock_is_let_in_and_a_used_request_is_not(live):
    path = "/store/agreement.json"
    used = signed(live, NODES[0], f"GET {path}")
    assert httpx.get(live.url + path, headers=used).status_code == 200
    with serve(Server(live.aggregator).app(), Listener()) as restarted:
        assert httpx.get(restarted + path, headers=used).status_code == 401
        assert httpx.get(restarted + path, headers=signed(live, NODES[0], f"GET {path}", -200)).status_code == 200


def test_a_member_past_its_rate_is_refused_and_holds_up_no_other(live, monkeypatch):
    monkeypatch.setattr(auth, "REQUESTS_PER_SECOND", 0.01)
    monkeypatch.setattr(auth, "BURST", 3.5)
    path, callers = "/store/agreement.json", [NODES[0]] * 5 + [NODES[1]] + [AUDITORS[0]] * 5
    statuses = [httpx.get(live.url + path, headers=signed(live, key, f"GET {path}")).status_code for key in callers]
    assert statuses == [200] * 3 + [429] * 2 + [200] * 6


def put_by_hand(live, path, length, body):
    raw = socket.create_connection(("127.0.0.1", httpx.URL(live.url).port))
    header = signed(live, NODES[0], f"PUT {path}")["Authorization"]
    raw.sendall(
        f"PUT {path} HTTP/1.1\r\nHost: x\r\nAuthorization: {header}\r\nContent-Length: {length}\r\n\r\n".encode()
    )
    raw.sendall(body)
    return raw


def test_a_node_that_has_left_or_is_banned_reads_nothing(live):
    live.federation.send(NODES[0], "resign")
    live.aggregator.ledger.nodes[1].statuses.append((live.aggregator.ledger.block, Status.BANNED))
    for key in NODES[:2]:
        with pytest.raises(Denied, match="no member"):
            live.client(key).read("rounds/00000/model.safetensors")
    assert live.client(NODES[2]).upload(1, live.submission(2).encode())


def test_an_oversized_body_is_refused_before_it_is_sent(live):
    with put_by_hand(live, "/rounds/1/uploads/any/0", 10**12, b"") as raw:
        assert raw.recv(12) == b"HTTP/1.1 413"


def test_transfers_that_break_off_go_on_from_there(live, monkeypatch):
    monkeypatch.setattr(client_module, "PIECE", 1000)
    client, data, offsets, receive = live.client(NODES[0]), live.submission(0).encode(), [], Uploads.receive
    monkeypatch.setattr(Uploads, "receive", lambda *it: offsets.append(it[3]) or receive(*it))
    path = f"/rounds/1/uploads/{sha256(data[:1000])[2:]}"
    with put_by_hand(live, f"{path}/0", len(data), data[:4000]):
        while client._json(path) < 4000:
            time.sleep(0.05)
        client.upload(1, data)
    assert (offsets, live.folder.store.read("rounds/00001/updates/0.update")) == ([0, 4000], data)

    def breaks_off(response):
        yield next(whole(response, 3000))
        raise httpx.ReadError("the line is down")

    name, whole = "rounds/00000/model.safetensors", httpx.Response.iter_bytes
    with monkeypatch.context() as broken, pytest.raises(Unreachable):
        broken.setattr(client_module, "RETRY_PAUSES", ())
        broken.setattr(httpx.Response, "iter_bytes", breaks_off)
        client.read(name)
    assert len(client._partial[1]) == 3000
    assert client.read(name) == live.folder.store.read(name)


def test_health_and_metrics_need_no_key(live):
    assert httpx.get(f"{live.url}/health").json() == {"status": "ok"}
    assert "fedledger_active_nodes 3.0" in httpx.get(f"{live.url}/metrics").text


def test_a_reply_that_trickles_in_is_given_up(live, monkeypatch):
    client = live.client(NODES[0])
    monkeypatch.setattr(client_module, "READ_SECONDS", -1)
    with pytest.raises(Unreachable, match="too slowly"):
        client.has_answer(1)


def test_a_restart_sends_the_round_that_was_prepared_and_leaves_its_files_alone(live, monkeypatch):
    """The first process's transaction may still be mined, and a second computation may give other metrics."""
    for node in range(3):
        live.client(NODES[node]).upload(1, live.submission(node).encode())
    with patch.object(live.federation, "finalise", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        live.aggregator.run(lambda round: None, silent)
    record = live.folder.store.read("rounds/00001/record.json")
    monkeypatch.setattr(Evaluator, "metrics", lambda *_: {"loss": 7.0})
    restarted = Aggregator(live.task, live.aggregator.ledger, live.folder, AGGREGATOR)
    restarted.run(lambda round: None, silent)
    assert restarted.ledger.line[0].outcome.record_hash == sha256(record)
