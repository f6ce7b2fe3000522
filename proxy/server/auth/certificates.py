"""The proxy's own certificate: given, or made once and kept."""

import hashlib
import ipaddress
import socket
import ssl
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from proxy.config import TlsConfig
from proxy.errors import StartupError
from proxy.server.stream import ALPN

_VALID_FOR = timedelta(days=3650)


@dataclass(frozen=True, slots=True)
class Certificate:
    """The files' contents, so that a worker started later shows what the others show."""

    chain: bytes
    key: bytes = field(repr=False)

    @property
    def leaf(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.chain)

    def binding(self) -> bytes | None:
        """tls-server-end-point (RFC 5929). A signature without a hash, as Ed25519's, has none."""
        if (algorithm := self.leaf.signature_hash_algorithm) is None:
            return None
        name = "sha256" if algorithm.name in ("md5", "sha1") else algorithm.name
        return hashlib.new(name, self.leaf.public_bytes(serialization.Encoding.DER)).digest()

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
        context.num_tickets = 0
        context.set_alpn_protocols([ALPN])
        with tempfile.TemporaryFile() as file:  # `ssl` reads only files; this one has no name
            file.write(self.key + b"\n" + self.chain)
            file.seek(0)
            context.load_cert_chain(f"/dev/fd/{file.fileno()}", password="")
        return context


def load_certificate(tls: TlsConfig, host: str) -> Certificate | None:
    try:
        if tls.cert_file and tls.key_file:
            chain, key = Path(tls.cert_file), Path(tls.key_file)
        elif tls.folder:
            chain, key = Path(tls.folder, "server.crt"), Path(tls.folder, "server.key")
            if not chain.exists():
                _make(chain, key, host)
        else:
            return None
        certificate = Certificate(chain.read_bytes(), key.read_bytes())
        certificate.binding()
        certificate.context()
    except (ssl.SSLError, ValueError):
        raise StartupError(
            f"{chain} and {key} must be a certificate and its key, in PEM and without a passphrase"
        ) from None
    except OSError as error:
        raise StartupError(f"cannot use the TLS file {error.filename}: {error.strerror}") from None
    return certificate


def _make(chain: Path, key_file: Path, host: str) -> None:
    if key_file.exists():
        raise StartupError(
            f"{key_file} has no {chain.name} beside it. Add that, or remove the key."
        )
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "pgmilvus")])
    hosts = {"localhost", "127.0.0.1", "::1", socket.gethostname(), host} - {"", "0.0.0.0", "::"}
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _VALID_FOR)
        .add_extension(x509.SubjectAlternativeName(map(_host_name, sorted(hosts))), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    key_file.touch(mode=0o600)
    key_file.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    chain.write_bytes(certificate.public_bytes(pem))


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
