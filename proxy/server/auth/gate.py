"""Login: from a client's first packet, through TLS and the password check, to who it is."""

import asyncio
import ipaddress
import logging
import shlex
import time
from collections.abc import Iterator, Mapping
from weakref import WeakValueDictionary

from proxy.errors import FatalError, SqlError, State
from proxy.milvus.writes.access import accepts, accepts_anyone
from proxy.server.auth.accounts import Accounts, answered_within
from proxy.server.auth.policy import Policy, Privileges
from proxy.server.auth.scram import Exchange
from proxy.server.stream import Stream
from proxy.session.settings import find_parameter
from proxy.session.shared_memory import FAILURES, SharedMemory, cell_for
from proxy.wire import backend, frontend
from proxy.wire.reader import BodyReader

_PROTOCOL_OPTION = "_pq_."
_NOT_SETTINGS = ("user", "database", "options", "replication")
_CHECKS_AT_ONCE = 16
CHECKS_NO_PASSWORD = (
    'this Milvus accepts any password, so login = "milvus" would let anyone in. '
    "Turn on its authentication (common.security.authorizationEnabled)."
)
_FREE_FOR_USER, _FREE_FOR_ADDRESS = 3, 30
_FIRST_DELAY, _LONGEST_DELAY = 0.125, 2.0
_MEMORY_SECONDS = 60
_WAITING_AT_ONCE = 8
_queues: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

_log = logging.getLogger(__name__)


def negotiate(stream: Stream, message: frontend.StartupMessage) -> None:
    """Settle on protocol 3.0."""
    unknown = [name for name in message.parameters if name.startswith(_PROTOCOL_OPTION)]
    if message.minor_version or unknown:
        stream.send(backend.negotiate_protocol_version(unknown))
    if not message.parameters.get("user"):
        raise FatalError(
            State.INVALID_AUTHORIZATION_SPECIFICATION,
            "no PostgreSQL user name specified in startup packet",
        )


def login_settings(parameters: Mapping[str, str]) -> dict[str, str]:
    given = dict(_command_line(parameters.get("options", "")))
    for name, text in parameters.items():
        if name not in _NOT_SETTINGS and not name.startswith(_PROTOCOL_OPTION):
            given[name] = text
    checked = {name.lower(): find_parameter(name).parse(text) for name, text in given.items()}
    return checked | {"session_authorization": parameters["user"]}


def _command_line(options: str) -> Iterator[tuple[str, str]]:
    """`-c name=value` and `--name=value`, where a backslash keeps a space."""
    words = shlex.shlex(options.rstrip("\\"), posix=True)
    words.whitespace_split, words.quotes, words.commenters = True, "", ""
    for word in words:
        if setting := word.removeprefix("--") if word.startswith("--") else word.removeprefix("-c"):
            name, _, value = setting.partition("=")
            yield name.replace("-", "_"), value


class Throttle:
    """Delays logins after failures from one address, or of one user there. It bars nobody."""

    def __init__(self, memory: SharedMemory, host: str, user: str) -> None:
        network = _network(host)
        self._memory = memory
        self._address = cell_for(network, FAILURES)
        self._source = f"{network} {user}"
        self._user = cell_for(self._source, FAILURES)

    def delay(self) -> float:
        excess = max(
            self._count(self._user) - _FREE_FOR_USER, self._count(self._address) - _FREE_FOR_ADDRESS
        )
        return 0.0 if excess < 0 else min(_FIRST_DELAY * 2.0 ** min(excess, 16), _LONGEST_DELAY)

    async def wait(self, *, failed: bool = False) -> None:
        """Sleep out the delay, a few logins at a time, so that more connections gain nothing."""
        delay = self.delay()
        if failed:
            self.failed()
        if delay:
            async with _queues.setdefault(self._source, asyncio.Semaphore(_WAITING_AT_ONCE)):
                await asyncio.sleep(delay)

    def failed(self) -> None:
        # Otherwise one address could fill every cell, by making up names.
        if self._count(self._address) < _FREE_FOR_ADDRESS:
            self._add(self._user)
        self._add(self._address)

    def _count(self, cell: int) -> int:
        pairs = zip(self._memory.column(cell), self._memory.column(cell + 1), strict=True)
        return sum(count for count, until in pairs if until > time.monotonic())

    def _add(self, cell: int) -> None:
        own, now = self._memory.own, int(time.monotonic())
        own[cell] = own[cell] + 1 if own[cell + 1] > now else 1
        own[cell + 1] = now + _MEMORY_SECONDS


def _network(host: str) -> str:
    """An address, or for IPv6 its /64, as whoever has one of those has them all."""
    return str(ipaddress.ip_network((host, 64), strict=False)) if ":" in host else host


class Gate:
    """Applies one policy. A reload makes a new gate, and logins under way end at the old one."""

    def __init__(self, policy: Policy, accounts: Accounts, memory: SharedMemory) -> None:
        self._policy = policy
        self._accounts = accounts
        self._memory = memory
        self._checks = asyncio.Semaphore(_CHECKS_AT_ONCE)
        self._tls = policy.certificate.context() if policy.certificate else None
        self._binding = policy.certificate.binding() if policy.certificate else None

    async def greet(self, stream: Stream) -> frontend.StartupMessage | frontend.CancelRequest:
        if not stream.decoder.buffered:
            await stream.readable()
        is_direct = bool(hello := stream.decoder.take_tls_hello())
        if is_direct:
            if self._tls is None:
                raise ConnectionAbortedError
            stream.start_tls(self._tls, hello)
        while True:
            message = await stream.receive()
            if is_direct and not (stream.tls and stream.tls.speaks_postgresql):
                raise ConnectionAbortedError
            match message:
                case frontend.CancelRequest():
                    return message
                case frontend.StartupMessage():
                    negotiate(stream, message)
                    return message
                case frontend.SSLRequest() if self._tls and not stream.tls:
                    stream.send(backend.ENCRYPTION_ACCEPTED)
                    stream.start_tls(self._tls)
                case _:
                    stream.send(backend.ENCRYPTION_REFUSED)

    async def authenticate(self, stream: Stream, user: str) -> Privileges:
        if self._policy.requires_tls and not stream.tls:
            raise FatalError(
                State.INVALID_AUTHORIZATION_SPECIFICATION,
                "this server takes only connections with TLS",
                hint="Connect with sslmode=require, or stricter.",
            )
        if not (self._policy.users or self._policy.pass_through):
            return Privileges()
        throttle = Throttle(self._memory, stream.peer[0], user)
        method = self._ask_milvus if self._policy.pass_through else self._scram
        if privileges := await method(stream, user, throttle):
            return privileges
        raise FatalError(
            State.INVALID_PASSWORD, f'password authentication failed for user "{user}"'
        )

    def is_own_login(self, privileges: Privileges) -> bool:
        """Whether a user's Milvus credentials are neither the proxy's nor another user's."""
        tokens = [each.privileges.token for each in self._policy.users.values()]
        tokens.append(self._accounts.endpoint(None).token)
        is_alone = privileges.token is not None and tokens.count(privileges.token) == 1
        return self._policy.pass_through or is_alone

    async def _scram(self, stream: Stream, name: str, throttle: Throttle) -> Privileges | None:
        user = self._policy.user(name)
        exchange = Exchange(user.verifier, self._binding if stream.tls else None)
        first = await _ask(stream, backend.authentication_sasl(exchange.mechanisms))
        challenge = exchange.challenge(first.string(), first.value() or b"")
        final = await _ask(stream, backend.authentication_sasl_continue(challenge))
        proof = exchange.verify(final.rest())
        # A right password waits as well, or silence would tell a guesser all there is to know.
        await throttle.wait(failed=proof is None)
        if proof is None:
            return None
        stream.send(backend.authentication_sasl_final(proof))
        return user.privileges

    async def _ask_milvus(self, stream: Stream, user: str, throttle: Throttle) -> Privileges | None:
        password = (await _ask(stream, backend.AUTHENTICATION_CLEARTEXT)).string()
        token, endpoint = f"{user}:{password}", self._accounts.endpoint(None)
        await throttle.wait()  # first, so that Milvus is spared too
        try:
            async with self._checks, answered_within():
                # Milvus cuts a token at its first colon, and would then judge another user.
                if not password or ":" in user or not await accepts(endpoint, token):
                    throttle.failed()
                    return None
                is_unguarded = await accepts_anyone(endpoint, user)
        except SqlError as error:  # a stranger is not told where Milvus is
            _log.warning("Milvus cannot check a password: %s", error.message)
            raise FatalError(State.SYSTEM_ERROR, "Milvus cannot check the password now") from None
        if is_unguarded:
            raise FatalError(State.INVALID_AUTHORIZATION_SPECIFICATION, CHECKS_NO_PASSWORD)
        return Privileges(token)


async def _ask(stream: Stream, request: bytes) -> BodyReader:
    stream.send(request)
    answer = await stream.receive()
    if not isinstance(answer, frontend.PasswordMessage):
        raise ConnectionAbortedError
    return BodyReader("password", answer.data)
