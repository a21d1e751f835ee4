"""eth-tester's blocks, transactions and receipts in the shapes that JSON-RPC gives them."""

from typing import Any

from eth.abc import BlockAPI, ReceiptAPI
from eth_tester.backends.pyevm import serializers
from pydantic.alias_generators import to_camel

_RENAMED = {"coinbase": "miner", "sha3_uncles": "sha3Uncles"}


def block_json(block: BlockAPI, full: bool, pending: bool = False) -> dict[str, Any]:
    """A block, with its transactions whole or as hashes."""
    fields = serializers.serialize_block(block, False, pending)
    fields |= {"logs_bloom": block.header.bloom.to_bytes(256), "extra_data": block.header.extra_data}
    transactions = [transaction_json(block, index) for index in range(len(block.transactions))] if full else None
    return dict(to_json(fields), **({"transactions": transactions} if full else {}))


def transaction_json(block: BlockAPI, index: int) -> dict[str, Any]:
    """One transaction of a block."""
    fields = serializers.serialize_transaction(block, block.transactions[index], index, False)
    fields["input"] = fields.pop("data")
    if "access_list" in fields:
        fields["access_list"] = [
            {"address": address, "storage_keys": [key.to_bytes(32) for key in keys]}
            for address, keys in fields["access_list"]
        ]
    return dict(to_json(fields | {"to": fields["to"] or None}))


def receipt_json(block: BlockAPI, receipts: tuple[ReceiptAPI, ...], index: int) -> dict[str, Any]:
    """The receipt of one transaction of a block."""
    transaction = block.transactions[index]
    fields = serializers.serialize_transaction_receipt(block, receipts, transaction, index, False, None)
    del fields["state_root"]
    for log in fields["logs"]:
        del log["type"]
        log["removed"] = False
    return dict(to_json(fields | {"to": fields["to"] or None, "logs_bloom": receipts[index].bloom.to_bytes(256)}))


def to_json(value: Any) -> Any:
    """Converts numbers and bytes to hexadecimal, and keys to camel case, at any depth."""
    match value:
        case bool() | None:
            return value
        case int():
            return hex(value)
        case bytes():
            return "0x" + bytes(value).hex()
        case dict():
            return {_RENAMED.get(key) or to_camel(key): to_json(item) for key, item in value.items()}
        case _:
            return [to_json(item) for item in value]
