"""Calls to Milvus over gRPC, with its failures turned into SQL errors."""

import asyncio
import time
from base64 import b64encode
from collections.abc import Awaitable, Callable
from enum import Enum
from functools import cache

from google.protobuf.message import DecodeError

from proxy.errors import SqlError, State
from proxy.milvus.protos import Message, common_pb, milvus_pb, new_request
from proxy.milvus.rpc.channel import Channel, Endpoint
from proxy.milvus.rpc.frames import Code, RpcError

MAX_REPLY_BYTES = 128 << 20
RETRY_SECONDS = 3.0
TIMEOUT_SECONDS = 60.0  # of a question about what Milvus holds

_SERVICE = milvus_pb.DESCRIPTOR.services_by_name["MilvusService"]


class Fault(Enum):
    """Why a call failed: the SQLSTATE, and the start of the message."""

    UNAVAILABLE = State.SYSTEM_ERROR, "Milvus is unavailable"
    TIMED_OUT = State.SYSTEM_ERROR, "Milvus did not answer"
    NO_DATABASE = State.INVALID_CATALOG_NAME, "Milvus has no such database"
    NO_COLLECTION = State.UNDEFINED_TABLE, "Milvus has no such collection"
    NO_PARTITION = State.UNDEFINED_TABLE, "Milvus has no such partition"
    NO_FIELD = State.UNDEFINED_COLUMN, "Milvus has no such field"
    NO_INDEX = State.OBJECT_NOT_IN_PREREQUISITE_STATE, "Milvus needs an index on each vector column"
    NOT_LOADED = State.OBJECT_NOT_IN_PREREQUISITE_STATE, "the collection is not loaded"
    BAD_LOGIN = State.INVALID_AUTHORIZATION_SPECIFICATION, "Milvus refused the credentials"
    FORBIDDEN = State.INSUFFICIENT_PRIVILEGE, "Milvus denied permission"
    INVALID = State.INVALID_PARAMETER_VALUE, "Milvus refused the request"
    UNSUPPORTED = State.FEATURE_NOT_SUPPORTED, "this Milvus does not support the request"
    TOO_LARGE = State.PROGRAM_LIMIT_EXCEEDED, "too much data for one Milvus call"
    OVERLOADED = State.INSUFFICIENT_RESOURCES, "Milvus is over a limit"
    OTHER = State.SYSTEM_ERROR, "Milvus failed"


class MilvusError(SqlError):
    def __init__(self, fault: Fault, reason: str) -> None:
        sqlstate, summary = fault.value
        super().__init__(sqlstate, f"{summary}: {reason}")
        self.fault = fault


class Tolerating:
    """Like `contextlib.suppress`, for the MilvusErrors that have one of these faults."""

    def __init__(self, *faults: Fault) -> None:
        self._faults = faults

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        return isinstance(error, MilvusError) and error.fault in self._faults


_GRPC_FAULTS: dict[int, Fault] = {
    Code.UNAVAILABLE: Fault.UNAVAILABLE,
    Code.CANCELLED: Fault.UNAVAILABLE,  # by a Milvus that is stopping
    Code.DEADLINE_EXCEEDED: Fault.TIMED_OUT,
    Code.UNAUTHENTICATED: Fault.BAD_LOGIN,
    Code.PERMISSION_DENIED: Fault.FORBIDDEN,
    Code.UNIMPLEMENTED: Fault.UNSUPPORTED,
    Code.RESOURCE_EXHAUSTED: Fault.OVERLOADED,
}
_STATUS_FAULTS = {
    3: Fault.OVERLOADED,
    4: Fault.OVERLOADED,
    8: Fault.OVERLOADED,
    9: Fault.OVERLOADED,
    10: Fault.UNSUPPORTED,
    100: Fault.NO_COLLECTION,
    101: Fault.NOT_LOADED,
    103: Fault.NOT_LOADED,
    200: Fault.NO_PARTITION,
    201: Fault.NOT_LOADED,
    700: Fault.NO_INDEX,
    800: Fault.NO_DATABASE,
    1100: Fault.INVALID,
    1101: Fault.INVALID,
    1400: Fault.BAD_LOGIN,
    1401: Fault.FORBIDDEN,
    1600: Fault.NO_COLLECTION,
    1700: Fault.NO_FIELD,
}
# Failures without a code of their own, or whose code gets lost on the way through a server.
_TOO_LARGE_PHRASES = ("larger than max", "results exceed the limit size")


def _status_fault(status: Message) -> Fault:
    reason = status.reason
    if status.code in _STATUS_FAULTS:
        return _STATUS_FAULTS[status.code]
    if "collection not loaded" in reason:
        return Fault.NOT_LOADED
    return Fault.UNAVAILABLE if status.retriable else Fault.OTHER


class Transport:
    """Sends calls over one channel, opened on first use. Cancelling a caller ends its call."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._login = b64encode((endpoint.token or "").encode()).decode()
        self._credentials = (("authorization", self._login),) if self._login else ()
        self._channel = Channel(endpoint, MAX_REPLY_BYTES)
        self.reply_bytes = 0  # of the latest reply: a caller's own, until it next waits
        self.before_closing: list[Callable[[], Awaitable[None]]] = []

    async def call(
        self, method: str, request: Message, database: str = "", timeout: float | None = None
    ) -> Message:
        """Send a request exactly once."""
        path, decode = _method(method)
        metadata: tuple[tuple[str, str], ...] = self._credentials
        if database:
            if not (database.isascii() and database.isprintable()):
                raise MilvusError(Fault.NO_DATABASE, database)
            metadata += (("dbname", database),)
        sent = request if isinstance(request, bytes) else request.SerializeToString()
        try:
            data = await self._channel.call(path, sent, metadata, timeout)
            reply, self.reply_bytes = decode(data), len(data)
        except RpcError as error:
            raise self._error(_GRPC_FAULTS.get(error.code, Fault.OTHER), str(error)) from None
        except DecodeError:
            raise self._error(Fault.OTHER, "its reply cannot be decoded") from None
        status: Message = getattr(reply, "status", reply)
        if status.code or status.error_code:
            raise self._error(_status_fault(status), status.reason)
        return reply

    async def ask(
        self, method: str, request: Message, database: str = "", timeout: float | None = None
    ) -> Message:
        """Send a request that is safe to repeat, riding out a brief outage."""
        give_up = None
        while True:
            try:
                return await self.call(method, request, database, timeout)
            except MilvusError as error:
                give_up = give_up or time.monotonic() + RETRY_SECONDS
                if error.fault is not Fault.UNAVAILABLE or time.monotonic() >= give_up:
                    raise
            await asyncio.sleep(0.1)

    async def look_up(self, method: str, database: str = "", **fields: object) -> Message:
        """Ask about what Milvus holds, with a request that has these fields."""
        request = new_request(method, **fields, **({"db_name": database} if database else {}))
        return await self.ask(method, request, database, TIMEOUT_SECONDS)

    async def close(self) -> None:
        while self.before_closing:
            await self.before_closing.pop()()
        await self._channel.close()

    def _error(self, fault: Fault, reason: str) -> MilvusError:
        if any(phrase in reason for phrase in _TOO_LARGE_PHRASES):
            fault = Fault.TOO_LARGE
        if token := self._endpoint.token:
            reason = reason.replace(token, "***").replace(self._login, "***")
        error = MilvusError(fault, reason[:1000])
        if fault is Fault.UNAVAILABLE:
            error.hint = f"Check that Milvus is running at {self._endpoint.uri}."
        return error


@cache
def _method(name: str) -> tuple[str, Callable[[memoryview], Message]]:
    """A method's path, and what decodes its reply."""
    reply = _SERVICE.methods_by_name[name].output_type.name
    return f"/{_SERVICE.full_name}/{name}", getattr(milvus_pb, reply, common_pb.Status).FromString
