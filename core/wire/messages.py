"""The EIP-712 messages that parties sign. Each is bound to one contract on one chain."""

from dataclasses import dataclass
from functools import cached_property

from eth_abi import encode
from eth_account import Account
from eth_account.messages import SignableMessage, encode_typed_data
from eth_account.signers.local import LocalAccount
from eth_keys.constants import SECPK1_N
from eth_keys.exceptions import BadSignature, ValidationError
from eth_utils.crypto import keccak

from fedledger.document import from_hex

SIGNATURE_SIZE = 65


@dataclass(frozen=True)
class Message:
    signable: SignableMessage

    def sign(self, key: LocalAccount) -> bytes:
        return bytes(key.sign_message(self.signable).signature)

    def signer(self, signature: bytes) -> str | None:
        """None unless the signature is in the one form that the contract accepts."""
        if len(signature) != SIGNATURE_SIZE or signature[-1] not in (27, 28):
            return None
        if int.from_bytes(signature[32:64]) > SECPK1_N // 2:
            return None
        try:
            return str(Account.recover_message(self.signable, signature=signature))
        except (BadSignature, ValidationError, ValueError):
            return None


@dataclass(frozen=True)
class Domain:
    chain_id: int
    contract: str

    @property
    def packed(self) -> bytes:
        return self.chain_id.to_bytes(32) + from_hex(self.contract)

    @property
    def name(self) -> str:
        """For the folder in which a party keeps this federation's files."""
        return f"{self.chain_id}-{self.contract}"

    def commitment(self, round: int, root: bytes) -> Message:
        return self._message("Commitment(uint32 round,bytes32 root)", round, root)

    def receipt(self, round: int, node: int, root: bytes) -> Message:
        return self._message("Receipt(uint32 round,uint32 node,bytes32 root)", round, node, root)

    def statement(self, round: int, subject: str, content: bytes) -> Message:
        """What a party says in one stage of hiding a round's updates."""
        declaration = "Statement(uint32 round,bytes32 subject,bytes32 content)"
        return self._message(declaration, round, keccak(text=subject), keccak(content))

    def request(self, line: str, time: int, nonce: bytes) -> Message:
        return self._message("Request(bytes32 line,uint64 time,bytes32 nonce)", keccak(text=line), time, nonce)

    @cached_property
    def _separator(self) -> bytes:
        domain = {"name": "fedledger", "version": "1", "chainId": self.chain_id}
        types = {"Any": [{"name": "any", "type": "bool"}]}
        return encode_typed_data(domain | {"verifyingContract": self.contract}, types, {"any": True}).header

    def _message(self, declaration: str, *values: object) -> Message:
        # Every field is of a static type, so EIP-712's struct encoding is the plain ABI encoding.
        types = [field.split()[0] for field in declaration[:-1].partition("(")[2].split(",")]
        body = keccak(keccak(text=declaration) + encode(types, values))
        return Message(SignableMessage(b"\x01", self._separator, body))
