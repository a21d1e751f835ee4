"""Posts and checks the nodes' signed votes on a model (BaFFLe's review), through the `Poll` contract."""

from eth_abi import encode
from eth_account.signers.local import LocalAccount

from fedledger.contracts.abi_types import compact
from fedledger.contracts.connection import NotIndexed
from fedledger.contracts.federation import artifact
from fedledger.contracts.ledger import Ledger
from fedledger.protocol.document import from_hex, to_hex
from fedledger.protocol.node_metadata import NodeMetadata


def post(ledger: Ledger, key: LocalAccount, round: int, metadata: dict[int, NodeMetadata]) -> str:
    """Puts the nodes' signed votes on chain, and returns the transaction's hash."""
    return to_hex(
        ledger.federation.connection.send(key, {"data": _creation(ledger, round, metadata)})["transactionHash"]
    )


def holds(ledger: Ledger, transaction: str | None, round: int, metadata: dict[int, NodeMetadata]) -> bool:
    """Whether that transaction made the poll of just these votes."""
    if not transaction:
        return False
    connection = ledger.federation.connection
    try:
        sent = connection.transaction(transaction)
    except NotIndexed:
        # The node's index shows nothing either way. The round's own blocks do.
        during = ledger.rounds[round - 1]
        block = connection.block_of(transaction, during.opened_at, during.finalised_at or ledger.block)
        if block is None:
            return False
        sent = connection.transaction(transaction, block)
    if sent["to"] or sent["input"] != to_hex(_creation(ledger, round, metadata)):
        return False
    return int(connection.receipt(transaction, int(sent["blockNumber"], 16))["status"], 16) == 1


def _creation(ledger: Ledger, round: int, metadata: dict[int, NodeMetadata]) -> bytes:
    votes = [
        (ledger.nodes[node].address, own.vote.poisoned, compact(from_hex(own.vote.signature)))
        for node, own in sorted(metadata.items())
        if own.vote
    ]
    types = ["address", "uint32", "(address,bool,(bytes32,bytes32))[]"]
    return from_hex(artifact("Poll")["bytecode"]) + encode(types, [ledger.federation.address, round, votes])
