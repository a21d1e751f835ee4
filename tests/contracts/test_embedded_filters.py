"""A stock client follows the embedded chain through filters, and prices its transactions by the fee history."""

import pytest
from web3 import Web3
from web3.exceptions import Web3RPCError

from fedledger.contracts.connection import Connection
from fedledger.contracts.embedded import filters
from fedledger.contracts.embedded.chain import EmbeddedChain
from fedledger.contracts.embedded.rpc import Rpc
from fedledger.contracts.federation import artifact

from support.chain import AGGREGATOR, EVERYONE, OWNER, STRANGER, Consortium, Network


@pytest.fixture(scope="module")
def rpc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    EmbeddedChain.create(folder, EVERYONE)
    with EmbeddedChain.open(folder) as chain:
        yield Rpc(chain)


def test_a_log_filter_reports_each_new_matching_event_once(rpc):
    consortium = Consortium(Network(Connection(rpc), None), admitted=False)
    event = Web3(rpc).eth.contract(consortium.federation.address, abi=artifact()["abi"]).events.AggregatorAnnounced
    consortium.send(AGGREGATOR, "announce", "before")
    announced = event.create_filter(from_block=0)
    consortium.send(AGGREGATOR, "halt", "another event")
    consortium.send(AGGREGATOR, "announce", "after")
    assert [log.args.url for log in announced.get_new_entries()] == ["after"]
    assert announced.get_new_entries() == []
    assert [log.args.url for log in announced.get_all_entries()] == ["before", "after"]


def test_block_and_transaction_filters_report_what_is_mined(rpc):
    eth = Web3(rpc).eth
    blocks, transactions = eth.filter("latest"), eth.filter("pending")
    receipt = Connection(rpc).send(OWNER, {"to": STRANGER.address, "value": 1})
    assert blocks.get_new_entries() == [receipt["blockHash"]]
    assert transactions.get_new_entries() == [receipt["transactionHash"]]
    assert eth.uninstall_filter(blocks.filter_id)
    with pytest.raises(Web3RPCError, match="filter not found"):
        blocks.get_new_entries()


def test_the_filter_polled_longest_ago_makes_room_for_a_new_one(monkeypatch):
    monkeypatch.setattr(filters, "MAX_FILTERS", 2)
    installed = filters.Filters(lambda: 0)
    polled, forgotten = (installed.install(lambda first, last: []) for _ in range(2))
    installed.changes(polled)
    installed.install(lambda first, last: [])
    assert installed.uninstall(polled)
    assert not installed.uninstall(forgotten)


@pytest.mark.parametrize("query", [7, {"fromBlock": "soon"}, {"topics": [[7]]}, {"address": ["0x"] * 9000}])
def test_a_malformed_filter_is_refused(rpc, query):
    assert "error" in rpc.respond({"method": "eth_newFilter", "params": [query]})


def test_the_fee_history_gives_each_blocks_base_fee_and_tip(rpc):
    eth = Web3(rpc).eth
    fees = {"maxFeePerGas": 10**10, "maxPriorityFeePerGas": 7, "gas": 21_000, "chainId": eth.chain_id}
    transfer = {"to": STRANGER.address, "nonce": eth.get_transaction_count(OWNER.address)}
    eth.send_raw_transaction(OWNER.sign_transaction(transfer | fees).raw_transaction)
    history = eth.fee_history(2, "latest", [25, 75])
    assert history["oldestBlock"] == eth.block_number - 1
    assert history["baseFeePerGas"][1:] == [eth.get_block(tag)["baseFeePerGas"] for tag in ("latest", "pending")]
    assert history["reward"][-1] == [7, 7]
