"""Checks that a federation runs fedledger's own contracts, so that its events mean what they say."""

from fedledger.contracts.federation import MODULES, artifact
from fedledger.contracts.ledger import Ledger
from fedledger.errors import Failure, Unreachable
from fedledger.protocol.document import from_hex, sha256
from fedledger.protocol.versions import PROTOCOL

# The length and SHA-256 of the creation code of each earlier protocol version.
_EARLIER_CODE = {1: (32_579, "0x2e7e73babf0abdf54f3e13686bf23c34890c07df7b6b6eb7f827ac49952f8e80")}


def require_genuine(ledger: Ledger) -> None:
    """Raises unless the federation, and each module that it calls, was deployed from fedledger's bytecode."""
    federation = ledger.federation
    creation = federation.connection.transaction(ledger.deployment, ledger.deployed_at)
    if federation.protocol == PROTOCOL:
        code = from_hex(artifact()["bytecode"])
        length, digest = len(code), sha256(code)
    else:
        length, digest = _EARLIER_CODE.get(federation.protocol, (0, ""))
    if creation["to"] is not None or sha256(from_hex(creation["input"])[:length]) != digest:
        raise Failure("the contract was not deployed from fedledger's bytecode")
    if federation.protocol < PROTOCOL:
        return
    for name, address in zip(MODULES, federation.read("modules"), strict=True):
        deployed = federation.connection.code(address)
        if not deployed:
            raise Unreachable(f"the chain's node does not give the code at {address}")
        if deployed != from_hex(artifact(name)["deployedBytecode"]):
            raise Failure(f"the contract's {name} module is not fedledger's")
