import datetime
import ipaddress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from eth_account import Account
from eth_keys.constants import SECPK1_N
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from fedledger.crypto.eip712 import Domain
from fedledger.crypto.keystore import address_of, create_keystore, open_keystore
from fedledger.errors import BadInput, Unreachable
from fedledger.transport.http_client import AggregatorClient
from fedledger.transport.http_server import Listener, serve

from support.chain import NODES

DOMAIN = Domain(5, "0x" + "11" * 20)


def test_a_commitment_is_standard_eip_712_in_one_form_only():
    domain = {"name": "fedledger", "version": "1", "chainId": 5, "verifyingContract": DOMAIN.contract}
    types = {"Commitment": [{"name": "round", "type": "uint32"}, {"name": "root", "type": "bytes32"}]}
    standard = bytes(Account.sign_typed_data(NODES[0].key, domain, types, {"round": 3, "root": bytes(32)}).signature)
    mirrored = standard[:32] + (SECPK1_N - int.from_bytes(standard[32:64])).to_bytes(32) + bytes([55 - standard[64]])
    commitment = DOMAIN.commitment(3, bytes(32))
    assert commitment.signer(standard) == NODES[0].address
    for other_form in (mirrored, standard[:64], bytes(64) + b"\x1b"):
        assert commitment.signer(other_form) is None


def test_a_keystore_needs_its_password_and_is_never_overwritten(tmp_path):
    path = tmp_path / "key.json"
    address = create_keystore(path, "right")
    assert open_keystore(path, "right").address == address
    assert address_of(str(path)) == address
    assert address_of(f" {address.lower()}\n") == address
    for mistake, cause in [
        (lambda: open_keystore(path, "wrong"), "password"),
        (lambda: create_keystore(path, "right"), "never overwritten"),
        (lambda: address_of("0x" + NODES[0].address[2:].swapcase()), "checksum"),
    ]:
        with pytest.raises(BadInput, match=cause):
            mistake()


def test_tls_is_served_and_an_unknown_certificate_refused(tmp_path, monkeypatch):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem, both = serialization.Encoding.PEM, tmp_path / "server.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    both.write_bytes(certificate.public_bytes(pem) + private)
    app = Starlette(routes=[Route("/store/file", lambda request: Response(b"contents"))])
    with serve(app, Listener(certificate=both)) as url:
        with pytest.raises(Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
            AggregatorClient(url, DOMAIN, NODES[0]).read("file")
        monkeypatch.setenv("SSL_CERT_FILE", str(both))
        assert AggregatorClient(url, DOMAIN, NODES[0]).read("file") == b"contents"
