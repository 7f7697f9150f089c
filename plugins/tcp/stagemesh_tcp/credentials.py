"""TLS contexts that admit only the holders of a mesh's secret.

The key of the mesh's certificate authority is derived from the secret, so every member can sign a
certificate for its own node key, and nobody else can.
"""

import secrets
import ssl
import tempfile
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

PEM = serialization.Encoding.PEM


class Credentials:
    def __init__(self, key: bytes, secret: bytes) -> None:
        self.server_name = _derive(secret, b"server name")[:16].hex()
        node = Ed25519PrivateKey.from_private_bytes(key)
        authority = Ed25519PrivateKey.from_private_bytes(_derive(secret, b"authority"))
        self.client = _context(ssl.PROTOCOL_TLS_CLIENT, node, authority)
        self.server = _context(ssl.PROTOCOL_TLS_SERVER, node, authority)
        self.server.num_tickets = 0
        self.server.sni_callback = self._screen

    def _screen(self, connection: object, name: str | None, context: object) -> int | None:
        """A TLS server shows its certificate first, so turn strangers away before that."""
        known = secrets.compare_digest(name or "", self.server_name)
        return None if known else ssl.ALERT_DESCRIPTION_ACCESS_DENIED


def peer_id(connection: ssl.SSLSocket) -> str:
    certificate = x509.load_der_x509_certificate(connection.getpeercert(binary_form=True) or b"")
    raw = certificate.public_key().public_bytes(
        serialization.Encoding.Raw, serialization.PublicFormat.Raw
    )
    return raw.hex()


def _derive(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, salt=None, info=b"stagemesh tcp " + purpose).derive(secret)


def _certificate(subject: Ed25519PrivateKey, authority: Ed25519PrivateKey) -> bytes:
    is_authority = subject is authority
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string("CN=mesh" if is_authority else "CN=node"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=mesh"))
        .public_key(subject.public_key())
        .serial_number(x509.random_serial_number())
        # Valid at any date, because appliances boot with wrong clocks.
        .not_valid_before(datetime(1950, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .sign(authority, None)
        .public_bytes(PEM)
    )


def _context(side: int, node: Ed25519PrivateKey, authority: Ed25519PrivateKey) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=_certificate(authority, authority).decode())
    # `ssl` reads keys only from files. This one is encrypted, with a password that is never stored.
    password = secrets.token_hex().encode()
    encryption = serialization.BestAvailableEncryption(password)
    with tempfile.NamedTemporaryFile() as file:
        file.write(node.private_bytes(PEM, serialization.PrivateFormat.PKCS8, encryption))
        file.write(_certificate(node, authority))
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return context
