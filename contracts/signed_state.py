"""What screens and optimiser carried out of a round, signed by the aggregator, for an auditor who cannot replay it."""

from eth_account.signers.local import LocalAccount

from fedledger.contracts.ledger import Ledger
from fedledger.errors import Corrupted, Malformed
from fedledger.protocol.layout import Weights
from fedledger.protocol.model_file import decode_weights, encode_weights, pack, unpack

# The subject under which a state is signed for an auditor who may not read the rounds that led to it.
HANDED_OVER = "state"


def sign_state(ledger: Ledger, key: LocalAccount, subject: str, round: int, state: Weights) -> bytes:
    """Encodes and signs the state after a round. `subject` says what it is signed for."""
    encoded = encode_weights(state)
    return _packed(round, encoded, ledger.federation.domain.statement(round, subject, encoded).sign(key))


def open_signed_state(ledger: Ledger, data: bytes, subject: str, name: str) -> tuple[int, Weights]:
    """Returns the round and the state in the file `name`. Raises `Corrupted` unless an aggregator signed them."""
    try:
        parts = unpack(data)
    except Malformed as error:
        raise Corrupted(f"{name}: {error}") from None
    round = int.from_bytes(parts.get("round", b"")[:2])
    state, signature = parts.get("state", b""), parts.get("signature", b"")
    signer = ledger.federation.domain.statement(round, subject, state).signer(signature)
    if signer not in ledger.bonds or data != _packed(round, state, signature):
        raise Corrupted(f"{name} is not signed by an aggregator")
    try:
        return round, decode_weights(state)
    except Malformed as error:
        raise Corrupted(f"{name}: {error}") from None


def _packed(round: int, state: bytes, signature: bytes) -> bytes:
    return pack({"round": round.to_bytes(2), "state": state, "signature": signature})
