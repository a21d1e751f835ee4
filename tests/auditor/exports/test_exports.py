"""The demo's certificate and ML-BOM, read by the in-toto and CycloneDX projects' own libraries."""

import json
import shutil

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from google.protobuf.json_format import Parse
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey

from fedledger.auditor.exports import certificate
from fedledger.auditor.locator import FederationLocator
from fedledger.protocol.document import sha256

from support.chain import STRANGER
from support.projects import command, query

pytestmark = pytest.mark.xdist_group("demo")


@pytest.fixture(scope="module")
def exported(demo, tmp_path_factory):
    out = tmp_path_factory.mktemp("export")
    command("audit", "export", demo[0], "--out", out)
    return out


def envelope_of(folder):
    return Envelope.from_dict(json.loads((folder / "model.intoto.json").read_text()))


def test_the_standards_own_libraries_accept_it(demo, exported):
    envelope = envelope_of(exported)
    statement, claimed = Parse(envelope.payload, statement_pb2.Statement()), json.loads(envelope.payload)["predicate"]
    Statement.copy_from_pb(statement).validate()
    public = {"public": claimed["signer"]["public_key"][2:]}
    assert envelope.verify([SSlibKey(next(iter(envelope.signatures)), "ed25519", "ed25519", public)], 1)
    assert statement.subject[0].digest["sha256"] == sha256((demo[0] / "model.safetensors").read_bytes())[2:]
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str((exported / "model.cdx.json").read_text()) is None
    shaped = {node for row in query("rounds", demo[0]) for node in row["included"]}
    assert [it["node"] for it in claimed["chain"]["contributors"]] == sorted(shaped)
    assert "The chain agrees" in command("audit", "check", exported, "--chain", demo[0]).stdout


@pytest.mark.parametrize("name", ["model.safetensors", "model.cdx.json", "model.intoto.json"])
def test_one_changed_byte_fails(exported, tmp_path, name):
    path = shutil.copytree(exported, tmp_path / "copy") / name
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert name in command("audit", "check", path.parent, status=1).stderr


def test_a_strangers_export_fails_against_the_chain(demo, tmp_path):
    target = FederationLocator.named(demo[0])
    ledger = target.ledger()
    certificate.export(target.verified_store(ledger), STRANGER, ledger.tip, None, tmp_path)
    assert "no auditor or node" in command("audit", "check", tmp_path, "--chain", demo[0], status=1).stderr


def test_a_site_proves_its_own_part(demo, tmp_path):
    node = next(it for it in query("nodes", demo[0]) if not it["penalties"])["index"]
    command("audit", "export", demo[0], "--node", node, "--out", tmp_path)
    command("audit", "check", tmp_path, "--chain", demo[0])
    own = json.loads(envelope_of(tmp_path).payload)["predicate"]["chain"]["contributions"]
    assert [it["round"] for it in own] == query("node", demo[0], node)["included"]
    assert own[0]["commitment"] == query("round", demo[0], own[0]["round"])["commitments"][str(node)]
