"""The server's side of SCRAM-SHA-256 (RFC 5802), with verifiers as PostgreSQL writes them.

scramp's server cannot be used: it refuses the empty user name that libpq sends.
"""

import hashlib
import hmac
import re
import secrets
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from scramp import ScramException
from scramp.utils import saslprep

from proxy.errors import FatalError, State

ITERATIONS = 4096
SALT_BYTES = 16
_PLAIN, _BOUND = "SCRAM-SHA-256", "SCRAM-SHA-256-PLUS"
_BINDING_FLAG = b"p=tls-server-end-point"
_KEY = "[A-Za-z0-9+/]{43}="
_VERIFIER = re.compile(rf"SCRAM-SHA-256\$([1-9][0-9]{{0,7}}):([A-Za-z0-9+/=]+)\$({_KEY}):({_KEY})")
_FIRST = re.compile(rb"((n|y|p=[^,]+),,)(n=[^,]*,r=([!-+\--~]+)(?:,.*)?)", re.DOTALL)
_FINAL = re.compile(rb"(c=([^,]+),r=([^,]+)(?:,.*)?),p=(%b)" % _KEY.encode(), re.DOTALL)


@dataclass(frozen=True, slots=True, repr=False)
class Verifier:
    iterations: int
    salt: bytes
    stored_key: bytes
    server_key: bytes

    @classmethod
    def of(cls, password: str, salt: bytes, iterations: int = ITERATIONS) -> Self:
        with suppress(ScramException):  # clients, too, then take the password as it is
            password = saslprep(password)
        salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, iterations)
        stored_key = hashlib.sha256(sign(salted, b"Client Key")).digest()
        return cls(iterations, salt, stored_key, sign(salted, b"Server Key"))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError."""
        if match := _VERIFIER.fullmatch(text):
            return cls(int(match[1]), *map(b64decode, match.groups()[1:]))
        raise ValueError

    def text(self) -> str:
        salt, stored, server = map(b64encode, (self.salt, self.stored_key, self.server_key))
        return (b"SCRAM-SHA-256$%d:%b$%b:%b" % (self.iterations, salt, stored, server)).decode()


class Exchange:
    """One login. `binding` is the hash of our certificate, if the client came through TLS."""

    def __init__(self, verifier: Verifier, binding: bytes | None) -> None:
        self.mechanisms = (_BOUND, _PLAIN) if binding else (_PLAIN,)
        self._verifier = verifier
        self._binding = binding or b""

    def challenge(self, mechanism: str, client_first: bytes) -> bytes:
        match = _FIRST.fullmatch(client_first)
        if not match or mechanism not in self.mechanisms:
            raise _malformed()
        header, flag, bare, nonce = match.groups()
        if flag not in ((_BINDING_FLAG,) if mechanism == _BOUND else (b"n", b"y")):
            raise _malformed()
        if flag == b"y" and self._binding:  # somebody has removed our offer to bind
            raise _binding_failed("negotiation error")
        self._channel = b64encode(header + (self._binding if mechanism == _BOUND else b""))
        self._nonce = nonce + b64encode(secrets.token_bytes(18))
        salt = b64encode(self._verifier.salt)
        challenge = b"r=%b,s=%b,i=%d" % (self._nonce, salt, self._verifier.iterations)
        self._said = bare + b"," + challenge
        return challenge

    def verify(self, client_final: bytes) -> bytes | None:
        """Our own proof, or None if the password is wrong."""
        match = _FINAL.fullmatch(client_final)
        if not match or match[3] != self._nonce:
            raise _malformed()
        if match[2] != self._channel:
            raise _binding_failed("check failed")
        said, stored_key = self._said + b"," + match[1], self._verifier.stored_key
        key = bytes(a ^ b for a, b in zip(b64decode(match[4]), sign(stored_key, said), strict=True))
        if not hmac.compare_digest(hashlib.sha256(key).digest(), stored_key):
            return None
        return b"v=" + b64encode(sign(self._verifier.server_key, said))


def sign(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, "sha256")


def _malformed() -> FatalError:
    return FatalError(State.PROTOCOL_VIOLATION, "malformed SCRAM message")


def _binding_failed(how: str) -> FatalError:
    return FatalError(State.INVALID_AUTHORIZATION_SPECIFICATION, f"SCRAM channel binding {how}")
