"""The connection behind a gateway that fails: no trouble passes for a revert, and no action is done twice."""

import time

import pytest
from eth.vm.forks.prague.state import PragueState
from eth_account import Account
from eth_account.typed_transactions import TypedTransaction
from hexbytes import HexBytes
from web3.exceptions import ContractLogicError

from fedledger.contracts import connection as connections
from fedledger.contracts import polls
from fedledger.contracts.connection import Connection
from fedledger.contracts.embedded.chain import EmbeddedChain
from fedledger.contracts.embedded.rpc import Rpc
from fedledger.contracts.federation import Federation, Reverted, calldata
from fedledger.contracts.ledger import Ledger
from fedledger.errors import Unreachable
from fedledger.transport import retry
from fedledger.transport.http_server import Listener, serve

from support.chain import AGGREGATOR, EVERYONE, OWNER, STRANGER, Consortium, Network, anvil, free_port
from support.proxy import HTTP_FAULTS, RPC_ERRORS, proxy

PAYMENT = {"to": STRANGER.address, "value": 1}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(connections, "RETRY_PAUSES", (0.001,) * 6, raising=False)


@pytest.fixture(scope="module")
def node():
    with anvil() as network:
        yield network


@pytest.fixture(scope="module")
def played(node):
    consortium = Consortium(node)
    consortium.round()
    return consortium


@pytest.fixture
def embedded(tmp_path):
    EmbeddedChain.create(tmp_path, EVERYONE)
    with EmbeddedChain.open(tmp_path) as chain, serve(Rpc(chain).app(), Listener()) as url:
        yield Network(Connection(Rpc(chain)), None, url)


def answering(method, *faults):
    """A script that gives these faults to the first requests for a method."""
    left = list(faults)
    return lambda call: left.pop(0) if call["method"] == method and left else None


@pytest.mark.parametrize("fault", [*HTTP_FAULTS, *RPC_ERRORS, "0x", {"error": "busy"}, {"result": 7}, {}], ids=str)
def test_a_failed_call_is_tried_again_and_is_never_a_revert(node, played, fault):
    with proxy(node.url) as gateway:
        federation = Federation(Connection.to(gateway.url), played.federation.address)
        gateway.script = answering("eth_call", fault, fault)
        assert federation.read("owner") == OWNER.address.lower()
        gateway.script = lambda _: fault
        with pytest.raises(Unreachable):
            federation.read("owner")


@pytest.mark.parametrize(
    "error",
    [
        {"code": 3, "message": "execution reverted", "data": "0x1234abcd"},
        {"code": -32000, "message": "Execution reverted", "data": "0x1234abcd"},
        {"code": -32015, "message": "VM execution error.", "data": "Reverted 0x1234abcd"},
        {"code": -32603, "message": "reverted with a custom error", "data": {"data": "0x1234abcd"}},
    ],
)
def test_each_clients_revert_is_a_revert_with_its_data(node, error):
    with proxy(node.url, script=lambda _: {"error": error}) as gateway, pytest.raises(ContractLogicError) as raised:
        Connection.to(gateway.url).call(PAYMENT)
    assert raised.value.data == "0x1234abcd"
    assert gateway.calls["eth_call"] == 1


def test_a_lagging_back_end_neither_lowers_the_head_nor_loses_a_block(node, played):
    with proxy(node.url) as gateway:
        connection = Connection.to(gateway.url)
        head = connection.confirmed()
        gateway.script = answering("eth_blockNumber", "stale block number")
        assert connection.confirmed() == head
        gateway.script = answering("eth_getBlockByNumber", "null")
        assert connection.block_hash(head) == node.connection.block_hash(head)
        gateway.script = answering("eth_getCode", "0x")
        assert connection.code(played.federation.address)
        assert connection.code(STRANGER.address) == b""
        with pytest.raises(Unreachable, match="lag"):
            connection.block_hash(head + 1)


def test_logs_come_whole_from_a_node_that_limits_their_range(node, played):
    def limited(call):
        query = call["params"][0]
        wide = int(query["toBlock"], 16) - int(query["fromBlock"], 16) > 1
        return {"error": {"code": -32602, "message": "range too large"}} if wide else None

    wanted = played.federation.address, 0, node.connection.height()
    with proxy(node.url, script=limited) as gateway:
        found = list(Connection.to(gateway.url).logs(*wanted))
    assert len(found) > 4
    assert found == list(node.connection.logs(*wanted))


@pytest.mark.parametrize("fault", ["null", "indexing"])
def test_a_transaction_that_left_the_index_is_found_by_its_block(node, fault):
    consortium = Consortium(node)
    number, submissions = consortium.open()
    poll = polls.post(consortium.ledger, AGGREGATOR, number, {})
    block = node.connection.request("eth_getTransactionReceipt", poll)["blockNumber"]
    consortium.finalise(number, submissions)
    unindexed = ("eth_getTransactionByHash", "eth_getTransactionReceipt")
    with proxy(node.url, script=lambda call: fault if call["method"] in unindexed else None) as gateway:
        ledger = Ledger(Federation(Connection.to(gateway.url), consortium.federation.address))
        assert polls.holds(ledger, poll, number, {})
        assert not polls.holds(ledger, "0x" + "12" * 32, number, {})
        connection = ledger.federation.connection
        assert connection.transaction(poll, int(block, 16))["hash"] == poll
        assert connection.receipt(poll, int(block, 16))["status"] == "0x1"
        with pytest.raises(connections.NotIndexed, match="no longer has"):
            connection.receipt(poll)


@pytest.mark.parametrize(
    "script",
    [
        ("eth_sendRawTransaction", "Known transaction"),
        ("eth_sendRawTransaction", "Nonce too low"),
        ("eth_sendRawTransaction", "lost", "rate limit"),
        ("eth_sendRawTransaction", "dropped", "internal error"),
        ("eth_getTransactionReceipt", *["indexing"] * 100),
        ("eth_getTransactionReceipt", "internal error", "html", "null"),
    ],
    ids=lambda script: script[1],
)
@pytest.mark.parametrize("chain", ["node", "embedded"])
def test_a_payment_is_made_once_whatever_the_node_replies(request, chain, script):
    network = request.getfixturevalue(chain)
    before = network.connection.web3.eth.get_balance(STRANGER.address)
    with proxy(network.url, script=answering(*script)) as gateway:
        assert Connection.to(gateway.url).send(OWNER, PAYMENT)["status"] == 1
    assert network.connection.web3.eth.get_balance(STRANGER.address) == before + 1


def test_sending_again_after_an_outage_waits_for_the_first_transaction(node, monkeypatch):
    def outage(call):
        return "503" if gateway.calls["eth_sendRawTransaction"] and call["method"] != "eth_sendRawTransaction" else None

    monkeypatch.setattr("fedledger.contracts.pending_transaction.RESEND_SECONDS", 0.03)
    before = node.connection.balance(STRANGER.address)
    with proxy(node.url, script=outage) as gateway:
        connection = Connection.to(gateway.url)
        with pytest.raises(Unreachable, match="not confirmed"):
            connection.send(OWNER, PAYMENT)
        gateway.script = None
        connection.send(OWNER, PAYMENT)
    assert node.connection.balance(STRANGER.address) == before + 1


def test_a_node_that_calls_every_fee_too_low_cannot_run_the_fees_up(node, monkeypatch):
    def refuse(call):
        if call["method"] != "eth_sendRawTransaction":
            return None
        offers.append(TypedTransaction.from_bytes(HexBytes(call["params"][0])).as_dict()["maxFeePerGas"])
        return {"error": {"code": -32000, "message": "transaction underpriced"}}

    offers = []
    monkeypatch.setattr("fedledger.contracts.pending_transaction.RESEND_SECONDS", 0.15)
    with proxy(node.url, script=refuse) as gateway, pytest.raises(Unreachable, match="underpriced"):
        Connection.to(gateway.url).send(OWNER, PAYMENT)
    assert offers[0] < offers[-1] < 6 * offers[0]


def test_a_poll_that_was_sent_and_never_mined_does_not_hold(node, played):
    pending = {"result": {"hash": "0x" + "12" * 32, "to": None, "input": "0x", "blockNumber": None}}
    with proxy(node.url, script=lambda call: pending if call["method"] == "eth_getTransactionByHash" else None) as it:
        ledger = Ledger(Federation(Connection.to(it.url), played.federation.address))
        assert not polls.holds(ledger, "0x" + "12" * 32, 1, {})


def test_thirty_payments_through_a_failing_gateway_are_thirty(node):
    before = node.connection.web3.eth.get_balance(STRANGER.address)
    with proxy(node.url, share=0.2, seed=1) as gateway:
        connection = Connection.to(gateway.url)
        for _ in range(30):
            retry.retry_until_reachable(lambda: connection.send(OWNER, PAYMENT))
    assert len(gateway.faults) > 12
    assert node.connection.web3.eth.get_balance(STRANGER.address) == before + 30


@pytest.mark.parametrize("chain", ["node", "embedded"])
def test_an_account_without_money_is_told_so_at_once(request, chain):
    with pytest.raises(Unreachable, match="holds 0 ether"):
        request.getfixturevalue(chain).connection.send(Account.create(), {"to": STRANGER.address})


def test_an_account_without_money_can_use_a_free_gas_chain():
    with anvil("--base-fee", "0", "--gas-price", "0", "--disable-min-priority-fee", funded=[]) as free:
        assert free.connection.send(STRANGER, {"to": OWNER.address})["effectiveGasPrice"] == 0


def test_a_deadline_is_reached_on_a_chain_that_mines_no_empty_blocks(monkeypatch):
    def no_pending_block(call):
        return {"result": None} if call["params"] == ["pending", False] else None

    monkeypatch.setattr(connections, "IDLE_CHAIN_SECONDS", 0.5)
    with anvil() as idle, proxy(idle.url, script=no_pending_block) as gateway:
        connection = Connection.to(gateway.url)
        deadline = int(time.time()) + 2
        assert not connection.reached(OWNER, deadline)
        assert connection.height() == 0
        while not connection.reached(OWNER, deadline):
            assert time.time() < deadline + 10
            time.sleep(0.1)
        assert connection.now() >= deadline
        assert connection.height() <= 2


def test_the_embedded_chain_runs_a_transaction_once_and_a_revert_costs_nothing(embedded, monkeypatch):
    consortium, runs = Consortium(embedded), []
    apply = PragueState.apply_transaction
    monkeypatch.setattr(PragueState, "apply_transaction", lambda *given: runs.append(given) or apply(*given))
    consortium.send(AGGREGATOR, "announce", "https://example.org")
    assert len(runs) == 1
    before = embedded.connection.head(), consortium.balance(STRANGER.address)
    with pytest.raises(Reverted, match="OnlyAggregator"):
        consortium.send(STRANGER, "announce", "https://example.org")
    assert (embedded.connection.head(), consortium.balance(STRANGER.address)) == before
    owner = {"to": consortium.federation.address, "data": calldata("owner", [])}
    assert embedded.connection.call(owner, embedded.connection.height())[12:].hex() == OWNER.address[2:].lower()


def test_a_loopback_call_ignores_http_proxy(node, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    assert Connection.to(node.url).chain_id == 31337


def test_an_idle_day_takes_few_polls_and_news_makes_them_quick_again(monkeypatch):
    class Clock:
        now, pauses = 0.0, []

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds
            self.pauses.append(seconds)

    clock = Clock()
    monkeypatch.setattr(retry, "time", clock)
    poller = retry.Poller()
    while clock.now < 86_400:
        poller.wait("round 1")
    assert len(clock.pauses) < 6_000
    poller.wait("round 2")
    assert clock.pauses[-2:] == [15, 0.1]
