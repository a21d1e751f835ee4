"""Reads back the backdoor trigger that counted against a node."""

from fedledger.contracts.verified_store import VerifiedStore
from fedledger.protocol.model_file import encode_weights
from fedledger.protocol.round_record import EvidenceKind
from fedledger.storage.store import NotStored


def stored_trigger(verified_store: VerifiedStore, node: int) -> bytes:
    """Returns the trigger behind the last strike on chain against a node, as a safetensors file."""
    for round in reversed(verified_store.ledger.line):
        if any(evidence.test is EvidenceKind.TRIGGER and evidence.node == node for evidence in round.evidence):
            found = verified_store.findings(round.number)
            names = {part: f"backdoor|{node}/{part}" for part in ("target", "mask", "pattern")}
            if found.keys() >= {*names.values()}:
                return encode_weights({part: found[name] for part, name in names.items()})
    raise NotStored(f"a trigger against node {node}")
