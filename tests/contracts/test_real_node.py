"""What a real node does and the embedded chain does not: slow blocks, rising fees, reorganisations and limits."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from fedledger.contracts import pending_transaction
from fedledger.contracts.connection import Connection
from fedledger.contracts.federation import Federation
from fedledger.contracts.ledger import Ledger
from fedledger.errors import Unreachable

from support.chain import OWNER, STRANGER, Consortium, anvil, free_port

PAYMENT = {"to": STRANGER.address, "value": 1}


@pytest.fixture
def node():
    with anvil() as network:
        yield network


def until(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


def test_a_stuck_transaction_is_sent_again_with_higher_fees_and_mined_once(node, monkeypatch):
    monkeypatch.setattr(pending_transaction, "RESEND_SECONDS", 0.5)
    request, eth = node.connection.request, node.connection.web3.eth
    before = eth.get_balance(STRANGER.address)
    request("evm_setAutomine", False)
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(Connection.to(node.url).send, OWNER, PAYMENT)
        until(lambda: request("txpool_content")["pending"])
        request("anvil_setNextBlockBaseFeePerGas", hex(10**12))
        until(lambda: request("evm_mine") and sending.done())
    assert sending.result()["effectiveGasPrice"] > 10**10
    assert eth.get_balance(STRANGER.address) - before == 1
    assert eth.get_transaction_count(OWNER.address) == 1


def test_a_transaction_waits_for_its_confirmations_and_survives_a_reorganisation(node, monkeypatch):
    monkeypatch.setattr(pending_transaction, "RESEND_SECONDS", 0.5)
    request, eth = node.connection.request, node.connection.web3.eth
    fork = request("evm_snapshot")
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(Connection.to(node.url, confirmations=3).send, OWNER, PAYMENT)
        until(lambda: eth.get_transaction_count(OWNER.address))
        assert not sending.done()
        request("evm_revert", fork)
        until(lambda: request("evm_mine") and sending.done())
    assert sending.result()["blockNumber"] <= eth.block_number - 3
    assert eth.get_transaction_count(OWNER.address) == 1


def test_a_trail_reads_only_confirmed_blocks_and_forgets_dropped_ones(node):
    consortium, request = Consortium(node), node.connection.request
    consortium.round()
    fork = request("evm_snapshot")
    consortium.round(selected=[0, 1])
    careful = Ledger(Federation(Connection.to(node.url, confirmations=2), consortium.federation.address))
    assert consortium.ledger.tip == 2
    assert careful.tip == 1
    request("evm_revert", fork)
    request("anvil_mine", 3)
    assert consortium.ledger.tip == 1
    consortium.round(selected=[2, 3])
    assert [node.turns for node in consortium.ledger.nodes] == [[1], [1], [1, 2], [1, 2]]


def test_a_chain_without_a_base_fee_is_paid_by_gas_price():
    with anvil("--hardfork", "berlin") as old:
        assert old.connection.send(OWNER, PAYMENT)["type"] == 0


def test_logs_are_paged_and_requests_tried_again_behind_a_limited_gateway(node):
    consortium, refusals = Consortium(node), []
    for _ in range(3):
        consortium.round()
    logs = node.connection.logs(consortium.federation.address, 0, node.connection.height())
    # No client can ask for less than one block.
    limit = max(Counter(log["blockNumber"] for log in logs).values())

    class Gateway(BaseHTTPRequestHandler):
        def do_POST(self):
            request = httpx.Response(200, content=self.rfile.read(int(self.headers["Content-Length"]))).json()
            submission = httpx.post(node.url, json=request)
            if request["method"] == "eth_getLogs" and len(submission.json()["result"]) > limit:
                refusals.append("too many")
                error = {"code": -32005, "message": f"query returned more than {limit} results"}
                submission = httpx.Response(200, json={"jsonrpc": "2.0", "id": request["id"], "error": error})
            elif request["id"] % 3 == 0 and request["id"] not in refusals:
                refusals.append(request["id"])
                submission = httpx.Response(429)
            self.send_response(submission.status_code)
            self.end_headers()
            self.wfile.write(submission.content)

    with HTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        ledger = Ledger(
            Federation(Connection.to(f"http://127.0.0.1:{server.server_port}"), consortium.federation.address)
        )
        server.shutdown()
    assert ledger.rounds == consortium.ledger.rounds
    assert ledger.nodes == consortium.ledger.nodes
    assert {"too many", 3} <= set(refusals)


def test_an_error_names_the_host_and_not_the_api_key():
    with pytest.raises(Unreachable) as raised:
        Connection.to(f"http://user:secret@127.0.0.1:{free_port()}/v3/secret").confirmed()
    assert "secret" not in str(raised.value)
