"""Self-signed TLS certificates, which clients pin.

There is no certificate authority, since whoever held its key could pose as any server. A server's URL carries its
certificate after `#certificate=`. The owner's URL comes with each kit, and the aggregator announces its own on chain.
"""

import base64
import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedledger.storage.atomic import write_durably
from fedledger.storage.kit import Kit
from fedledger.transport.addresses import PIN

# RFC 5280's date for a certificate that does not expire. A federation must not stop on some day years from now.
_NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


def ensure_certificate(kit: Kit, host: str) -> None:
    """Makes the kit's TLS key and certificate if it has none, and puts the certificate where others can be given it."""
    if not kit.tls_key.exists():
        write_durably(kit.tls_key, _key_and_certificate(host))
    write_durably(kit.certificate, _certificate(kit).public_bytes(serialization.Encoding.PEM))


def pinned_url(url: str, kit: Kit) -> str:
    """`url` with the kit's certificate, which is then the only one that clients accept there."""
    encoded = _certificate(kit).public_bytes(serialization.Encoding.DER)
    return url + PIN + base64.urlsafe_b64encode(encoded).decode()


def _certificate(kit: Kit) -> x509.Certificate:
    return x509.load_pem_x509_certificate(kit.tls_key.read_bytes())


def _key_and_certificate(host: str) -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string("CN=fedledger")
    yesterday = datetime.now(UTC) - timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), yesterday, _NEVER)
        .add_extension(x509.SubjectAlternativeName([_general_name(host)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem) + private


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
