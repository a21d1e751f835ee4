"""Every message is held to eth-account's encoding of EIP-712."""

import pytest
from eth_account import Account
from eth_utils import keccak
from hypothesis import given
from hypothesis import strategies as st

from fedledger.crypto.eip712 import Domain

KEY = Account.from_key(b"k" * 32)
DOMAIN = Domain(5, "0x" + "11" * 20)
UINT32, HASH = st.integers(0, 2**32 - 1), st.binary(min_size=32, max_size=32)
# For each method of Domain, each field's name, Solidity type and values. Text and bytes are signed by their hashes.
MESSAGES = {
    "commitment": [("round", "uint32", UINT32), ("root", "bytes32", HASH)],
    "receipt": [("round", "uint32", UINT32), ("node", "uint32", UINT32), ("root", "bytes32", HASH)],
    "vote": [("round", "uint32", UINT32), ("poisoned", "bool", st.booleans())],
    "statement": [("round", "uint32", UINT32), ("subject", "hashed", st.text()), ("content", "hashed", st.binary())],
    "request": [
        ("line", "hashed", st.text()),
        ("time", "uint64", st.integers(0, 2**64 - 1)),
        ("nonce", "bytes32", HASH),
    ],
}


def hashed(value):
    return keccak(value.encode() if isinstance(value, str) else value)


@pytest.mark.parametrize("name", MESSAGES)
@given(data=st.data())
def test_a_message_is_signed_as_eth_account_signs_it(name, data):
    arguments, fields, message = [], [], {}
    for field, kind, values in MESSAGES[name]:
        arguments.append(data.draw(values))
        fields.append({"name": field, "type": kind.replace("hashed", "bytes32")})
        message[field] = hashed(arguments[-1]) if kind == "hashed" else arguments[-1]
    domain = {"name": "fedledger", "version": "1", "chainId": 5, "verifyingContract": DOMAIN.contract}
    standard = Account.sign_typed_data(KEY.key, domain, {name.title().replace("_", ""): fields}, message)
    assert getattr(DOMAIN, name)(*arguments).sign(KEY) == bytes(standard.signature)


def test_every_message_is_covered():
    methods = {name: member for name, member in vars(Domain).items() if callable(member) and name[0] != "_"}
    assert methods.keys() == MESSAGES.keys()
