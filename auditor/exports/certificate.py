"""Writes and checks an export: a weights file, its ML-BOM, and an in-toto statement about both in a DSSE envelope.

DSSE's libraries know no Ethereum key, so the envelope is signed with an Ed25519 key that the account vouches for.
"""

import json
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from eth_account.signers.local import LocalAccount
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import Error as SigningError
from securesystemslib.signer import CryptoSigner, SSlibKey

from fedledger.auditor.exports.bom import bill_of_materials
from fedledger.auditor.exports.provenance import OnChain, Provenance, Signer
from fedledger.auditor.verdict import Verdict
from fedledger.contracts.ledger import Ledger
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.crypto.eip712 import Domain, Message
from fedledger.crypto.seeds import derive
from fedledger.errors import BadInput, Failure
from fedledger.protocol.document import from_hex, sha256, to_hex
from fedledger.protocol.model_file import model_hash, read_weights
from fedledger.storage.atomic import occupied, write_durably
from fedledger.storage.store import MODEL

BOM = "model.cdx.json"
_TABLE_MODEL = "model.json"
ENVELOPE = "model.intoto.json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
PREDICATE_TYPE = "urn:fedledger:provenance:1"


def require_empty(out: Path) -> None:
    """Refuses an output folder that holds anything."""
    if occupied(out):
        raise BadInput(f"{out} already holds something; name a new or empty folder")


def export(verified_store: VerifiedStore, key: LocalAccount, round: int, verdict: Verdict | None, out: Path) -> None:
    """Writes a round's model with its ML-BOM and a signed certificate.

    It covers the whole federation if `key` is an auditor's, and one site's part if it is a node's.
    """
    ledger, guarantee = verified_store.ledger, verified_store.capabilities.guarantee
    secret = Ed25519PrivateKey.from_private_bytes(derive(bytes(key.key), "export"))
    public = secret.public_key().public_bytes_raw()
    binding = _binding(ledger.federation.domain, public).sign(key)
    provenance = Provenance(
        chain=OnChain.of(ledger, round, _site(ledger, key.address)),
        head=str(ledger.federation.connection.block_hash(ledger.block)),
        privacy=f"{guarantee.label}, at delta {guarantee.delta:g}" if guarantee else "no guarantee",
        checks=verdict.passed if verdict else [],
        skipped=verdict.skipped if verdict else {},
        layout=verified_store.agreement.layout,
        signer=Signer(address=key.address, public_key=to_hex(public), binding=to_hex(binding)),
    )
    files = {MODEL: verified_store.model_file(round)}
    bom = bill_of_materials(provenance, MODEL, sha256(files[MODEL])[2:], verified_store.record(round).metrics)
    files[BOM] = json.dumps(bom, indent=1).encode()
    exported = verified_store.exported_model(round)
    if exported:
        files[_TABLE_MODEL] = exported
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": name, "digest": {"sha256": sha256(data)[2:]}} for name, data in files.items()],
        "predicateType": PREDICATE_TYPE,
        "predicate": provenance.model_dump(mode="json"),
    }
    envelope = Envelope(json.dumps(statement).encode(), PAYLOAD_TYPE, {})
    envelope.sign(CryptoSigner(secret))
    for name, data in (files | {ENVELOPE: json.dumps(envelope.to_dict()).encode()}).items():
        write_durably(out / name, data)


def check(folder: Path) -> Provenance:
    """Checks an export's signature, file hashes and model root. It needs neither key nor network."""
    missing = [name for name in (ENVELOPE, MODEL, BOM) if not (folder / name).is_file()]
    if missing:
        raise BadInput(f"{folder} has no {missing[0]}; name a folder that `fedledger audit export` wrote")
    try:
        envelope = Envelope.from_dict(json.loads((folder / ENVELOPE).read_bytes()))
        statement = json.loads(envelope.payload)
        provenance = Provenance.model_validate(statement["predicate"])
        public, chain = from_hex(provenance.signer.public_key), provenance.chain
        envelope.verify([SSlibKey.from_crypto(Ed25519PublicKey.from_public_bytes(public))], 1)
        voucher = _binding(Domain(chain.chain_id, chain.contract), public).signer(from_hex(provenance.signer.binding))
        digests = {subject["name"]: subject["digest"]["sha256"] for subject in statement["subject"]}
    except (SigningError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Failure(f"{ENVELOPE} is not a signed export ({type(error).__name__})") from None
    if voucher != provenance.signer.address:
        raise Failure(f"{provenance.signer.address} did not sign this export")
    for name in (MODEL, BOM, *([_TABLE_MODEL] if (folder / _TABLE_MODEL).is_file() else [])):
        if digests.get(name) != sha256((folder / name).read_bytes())[2:]:
            raise Failure(f"{name} is not the file that was signed")
    if model_hash(provenance.layout, read_weights(folder / MODEL)) != chain.model_root:
        raise Failure(f"{MODEL} is not the model of round {chain.round}")
    return provenance


def check_on_chain(provenance: Provenance, ledger: Ledger) -> None:
    """Raises unless the chain shows the signer, the round and the contributors that an export claims."""
    claimed, signer = provenance.chain, provenance.signer.address
    if not ledger.holds(provenance.head):
        raise Failure(f"this chain does not hold block {provenance.head}")
    if signer not in (*ledger.approvals, *ledger.node_at):
        raise Failure(f"{signer} is no auditor or node of this federation")
    if claimed.round not in (round.number for round in ledger.line):
        raise Failure(f"round {claimed.round} does not stand on this chain; it may have been overturned since")
    if claimed != OnChain.of(ledger, claimed.round, _site(ledger, signer)):
        raise Failure("the chain gives other contributors, rounds or epsilon than the export")


def _site(ledger: Ledger, signer: str) -> str | None:
    return signer if signer in ledger.node_at else None


def _binding(domain: Domain, public: bytes) -> Message:
    return domain.statement(0, "export key", public)
