"""The users and the TLS certificate that the configuration names, read and checked."""

import hashlib
import ipaddress
import os
import secrets
import socket
import ssl
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import mode

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from proxy.config import Config, MilvusConfig, TlsConfig, UserConfig
from proxy.errors import StartupError
from proxy.milvus.rpc.channel import Endpoint
from proxy.server.auth.scram import ITERATIONS, SALT_BYTES, Verifier, sign
from proxy.server.stream import ALPN

_VALID_FOR = timedelta(days=3650)
_SET_A_PASSWORD = (
    "Set PGMILVUS_PASSWORD or PGMILVUS_PASSWORD_FILE, or add [[users]] to the configuration."
)


@dataclass(frozen=True, slots=True)
class Certificate:
    """A certificate and its key in PEM. Read once, so that a restarted worker has the same."""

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


@dataclass(frozen=True, slots=True)
class Privileges:
    token: str | None = field(default=None, repr=False)  # None for the proxy's own
    databases: frozenset[str] | None = None
    read_only: bool = False


@dataclass(frozen=True, slots=True)
class User:
    verifier: Verifier
    privileges: Privileges = Privileges()


@dataclass(frozen=True, slots=True)
class Policy:
    users: Mapping[str, User]
    pass_through: bool
    certificate: Certificate | None
    requires_tls: bool
    iterations: int  # what most users' verifiers have
    secret: bytes = field(repr=False)

    def user(self, name: str) -> User:
        """A user. An unknown name gets a stable salt and a random key, so that it looks known."""
        keys = secrets.token_bytes(32), secrets.token_bytes(32)
        nobody = Verifier(self.iterations, _salt(self.secret, name), *keys)
        return self.users.get(name, User(nobody))


def load_policy(config: Config, secret: bytes | None = None) -> Policy:
    """Check the login settings, then read or make their files. A reload keeps the `secret`."""
    password = read_secret("password", config.password, config.password_file)
    _check_login(config, has_users=bool(password or config.users))
    requires_tls = _check_tls(config)
    users = {each.name: _user(each) for each in config.users}
    if len(users) < len(config.users) or (password and config.user in users):
        raise StartupError("invalid configuration: two users have the same name")
    certificate = load_certificate(config.tls, config.host)
    # The key outlasts a restart, as real salts do. Derived from a password, salts would betray it.
    secret = secret or sign(certificate.key if certificate else secrets.token_bytes(), b"salts")
    iterations = mode([each.verifier.iterations for each in users.values()] or [ITERATIONS])
    if password:
        users[config.user] = User(Verifier.of(password, _salt(secret, config.user), iterations))
    return Policy(users, config.login == "milvus", certificate, requires_tls, iterations, secret)


def milvus_endpoint(milvus: MilvusConfig, uri: str, token: str | None = None) -> Endpoint:
    token = token or read_secret("milvus.token", milvus.token, milvus.token_file)
    tls = milvus.ca_file, milvus.cert_file, milvus.key_file, milvus.server_name
    return Endpoint(uri, token, *tls, milvus.release)


def read_secret(name: str, value: str | None, file: str | None) -> str | None:
    if file is not None:
        if value is not None:
            raise StartupError(f"give either {name} or {name}_file, not both")
        try:
            value = Path(file).read_text(encoding="utf-8-sig").rstrip("\r\n")
        except OSError as error:
            raise StartupError(f"cannot read {name}_file {file}: {error.strerror}") from None
        except ValueError:
            raise StartupError(f"{name}_file {file} is not UTF-8 text") from None
    if value == "":
        raise StartupError(f"{name} is empty: give it a value, or leave it out")
    return value


def _check_login(config: Config, *, has_users: bool) -> None:
    milvus = config.milvus
    token = read_secret("milvus.token", milvus.token, milvus.token_file)
    if not milvus.is_embedded:
        token = milvus_endpoint(milvus, milvus.uri, token).token
    if config.login == "milvus":
        if has_users:
            raise StartupError('with login = "milvus", Milvus has the users: remove those here')
        if milvus.is_embedded:
            raise StartupError('login = "milvus" needs a Milvus that checks passwords')
    elif not has_users and not _is_loopback(config.host):
        raise StartupError(
            f"refusing to listen on {config.host!r}: without a login, only loopback is served. "
            + _SET_A_PASSWORD
        )
    elif not has_users and (token or milvus.cert_file):
        raise StartupError(
            "refusing to start: without a login, anyone on this machine could use the "
            f"credentials for Milvus. {_SET_A_PASSWORD}"
        )


def _check_tls(config: Config) -> bool:
    """Whether clients must use TLS."""
    tls = config.tls
    if bool(tls.cert_file) != bool(tls.key_file):
        raise StartupError("tls.cert_file and tls.key_file must be given together")
    if config.login == "milvus" and tls.required is False:
        raise StartupError('login = "milvus" sends passwords, so tls.required cannot be false')
    by_default = config.login == "milvus" or not _is_loopback(config.host)
    required = by_default if tls.required is None else tls.required
    if required and not (tls.cert_file or tls.folder):
        raise StartupError(
            "TLS is required, but there is no certificate. Set tls.cert_file and tls.key_file, "
            "or tls.folder (PGMILVUS_TLS_FOLDER) to have one made."
        )
    return required


def _user(user: UserConfig) -> User:
    try:
        verifier = Verifier.parse(user.verifier)
    except ValueError:
        raise StartupError(
            f"the verifier of user {user.name!r} is malformed: make one with `pgmilvus password`"
        ) from None
    variable = user.milvus_token_variable
    token = os.environ.get(variable) if variable else user.milvus_token
    if variable and not token:
        raise StartupError(f"user {user.name!r}: the variable {variable} is unset or empty")
    token = read_secret(f"user {user.name!r}: milvus_token", token, user.milvus_token_file)
    databases = None if user.databases is None else frozenset(user.databases)
    return User(verifier, Privileges(token, databases, user.read_only))


def _salt(secret: bytes, name: str) -> bytes:
    return sign(secret, b"salt:" + name.encode())[:SALT_BYTES]


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
