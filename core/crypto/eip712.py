"""The EIP-712 messages that parties sign. Each is bound to one contract on one chain."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from eth_account.messages import encode_typed_data
from eth_account.signers.local import LocalAccount
from eth_keys.backends import get_backend
from eth_keys.constants import SECPK1_N
from eth_keys.datatypes import PrivateKey, Signature
from eth_keys.exceptions import BadSignature
from eth_typing import ChecksumAddress
from eth_utils.address import to_checksum_address
from eth_utils.crypto import keccak

from fedledger.protocol.document import from_hex

SIGNATURE_SIZE = 65
# libsecp256k1 where coincurve is installed, and otherwise eth-keys' own, slower code.
_BACKEND = get_backend()


@dataclass(frozen=True)
class Message:
    """A digest to sign. It goes straight to eth-keys, since eth-account's own steps around that take far longer."""

    digest: bytes

    def sign(self, key: LocalAccount) -> bytes:
        """The ECDSA signature, as the 65 bytes r, s and v."""
        signature = _signing_key(key.key).sign_msg_hash(self.digest).to_bytes()
        return signature[:64] + bytes([27 + signature[64]])

    def signer(self, signature: bytes) -> str | None:
        """The address that signed, or None unless the signature is in the one form that the contract accepts."""
        if len(signature) != SIGNATURE_SIZE or signature[-1] not in (27, 28):
            return None
        if int.from_bytes(signature[32:64]) > SECPK1_N // 2:
            return None
        try:
            found = _BACKEND.ecdsa_recover(self.digest, Signature(signature[:64] + bytes([signature[64] - 27])))
        except BadSignature:
            return None
        return _address(found.to_bytes())


@dataclass(frozen=True)
class Domain:
    """A federation's EIP-712 domain, which makes each of its messages."""

    chain_id: int
    contract: str

    @property
    def packed(self) -> bytes:
        """The chain id and the contract's address, as Solidity's `abi.encodePacked` joins them."""
        return self.chain_id.to_bytes(32) + from_hex(self.contract)

    @property
    def name(self) -> str:
        """The name of the folder in which a party keeps this federation's files."""
        return f"{self.chain_id}-{self.contract}"

    def commitment(self, round: int, root: bytes) -> Message:
        """A node's commitment to the Merkle root of its submission."""
        return self._message("Commitment(uint32 round,bytes32 root)", round, root)

    def receipt(self, round: int, node: int, root: bytes) -> Message:
        """The aggregator's word that it has stored a node's submission."""
        return self._message("Receipt(uint32 round,uint32 node,bytes32 root)", round, node, root)

    def vote(self, round: int, poisoned: bool) -> Message:
        """A node's BaFFLe vote on whether the model that a round starts from is poisoned."""
        return self._message("Vote(uint32 round,bool poisoned)", round, poisoned)

    def statement(self, round: int, subject: str, content: bytes) -> Message:
        """What a party says in one stage of a round's secure aggregation."""
        declaration = "Statement(uint32 round,bytes32 subject,bytes32 content)"
        return self._message(declaration, round, keccak(text=subject), keccak(content))

    def request(self, line: str, time: int, nonce: bytes) -> Message:
        """An HTTP request, which its signature authenticates."""
        return self._message("Request(bytes32 line,uint64 time,bytes32 nonce)", keccak(text=line), time, nonce)

    @cached_property
    def _separator(self) -> bytes:
        domain = {"name": "fedledger", "version": "1", "chainId": self.chain_id}
        types = {"Any": [{"name": "any", "type": "bool"}]}
        return encode_typed_data(domain | {"verifyingContract": self.contract}, types, {"any": True}).header

    def _message(self, declaration: str, *values: int | bytes) -> Message:
        # Every field is an unsigned number, a truth value or a hash, which EIP-712 encodes as one word.
        words = (value.to_bytes(32) if isinstance(value, int) else value for value in values)
        return Message(keccak(b"\x19\x01" + self._separator + keccak(keccak(declaration.encode()) + b"".join(words))))


def address_for(private_key: bytes) -> ChecksumAddress:
    """The Ethereum address of a private key."""
    return _address(PrivateKey(private_key, _BACKEND).public_key.to_bytes())


@lru_cache(maxsize=1)
def _signing_key(secret: bytes) -> PrivateKey:
    return PrivateKey(secret, _BACKEND)


@lru_cache(maxsize=4096)
def _address(public_key: bytes) -> ChecksumAddress:
    return to_checksum_address(keccak(public_key)[-20:])
