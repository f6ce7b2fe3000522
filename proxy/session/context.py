"""All that a running statement may know of its session."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from proxy.catalog.schema import Collection
from proxy.config import Config
from proxy.errors import SqlError, State
from proxy.milvus import Engine
from proxy.milvus.requests import Batch, Read
from proxy.session.locks import Locks
from proxy.session.services import Account, Services
from proxy.session.settings import MESSAGE_LEVELS, Settings
from proxy.session.transaction import Transaction
from proxy.session.write_buffer import WriteBuffer
from proxy.wire import Decoder, backend


class Client(Protocol):
    decoder: Decoder  # holds what it has sent ahead

    def send(self, data: bytes) -> None:
        """Queue messages for the client."""

    async def flush(self) -> None:
        """Send what is queued, and wait while the client is not reading."""

    def copy_in(self) -> AsyncIterator[bytes]:
        """The data of a COPY FROM STDIN, up to its end."""


class Attachment:
    """State that a route keeps for one session. `Context.attached` makes it on first use."""

    def __init__(self, context: "Context") -> None:
        self.context = context

    async def close(self) -> None:
        """Let go of everything, at DISCARD ALL and at the session's end."""


_Attachment = TypeVar("_Attachment", bound=Attachment)


@dataclass(eq=False, slots=True)
class Context:
    services: Services
    client: Client
    account: Account
    pid: int
    user: str
    database: str  # Milvus's name for it
    transaction: Transaction
    settings: Settings
    read_only: bool = False  # the user may change nothing
    write_buffer: WriteBuffer = field(init=False)
    locks: Locks = field(init=False)
    _attachments: dict[type[Attachment], Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.write_buffer, self.locks = WriteBuffer(self), Locks(self)

    @property
    def config(self) -> Config:
        return self.services.config

    @property
    def engine(self) -> Engine:
        return self.account.engine

    async def collection(self, name: str) -> Collection | None:
        """A table as this session sees it, its own held definitions included."""
        if name in self.write_buffer.tables:
            return self.write_buffer.tables[name]
        return await self.engine.collection(self.database, name)

    async def collection_names(self) -> list[str]:
        held = self.write_buffer.tables
        stored = [
            name for name in await self.engine.collection_names(self.database) if name not in held
        ]
        return stored + [name for name, table in held.items() if table]

    def read(self, request: Read) -> AsyncGenerator[Batch, None]:
        """Rows from Milvus, which never miss a change that this session holds."""
        write_buffer = self.write_buffer
        return (write_buffer if write_buffer.steps or write_buffer.target else self.engine).read(
            request
        )

    def lock_table(self, table: str) -> AbstractAsyncContextManager[None]:
        """Meanwhile no other session of this proxy commits to the table."""
        return self.services.coordinator.exclusive(f"{self.database}/{table}")

    def lock_sequences(self, table: str) -> AbstractAsyncContextManager[None]:
        return self.services.coordinator.exclusive(f"{self.database}/{table}/next")

    def commits(self, table: str) -> int:
        return self.services.coordinator.commits(self.database, table)

    def require_writable(self, verb: str) -> None:
        if self.read_only:
            raise SqlError(
                State.INSUFFICIENT_PRIVILEGE,
                f'permission denied for {verb}: user "{self.user}" is read-only',
            )
        if self.settings["transaction_read_only"] == "on":
            raise SqlError(
                State.READ_ONLY_SQL_TRANSACTION, f"cannot execute {verb} in a read-only transaction"
            )

    def attached(self, kind: type[_Attachment]) -> _Attachment:
        if kind not in self._attachments:
            self._attachments[kind] = kind(self)
        attachment: _Attachment = self._attachments[kind]
        return attachment

    async def detach_all(self) -> None:
        while self._attachments:
            await self._attachments.popitem()[1].close()

    def notice(self, message: str) -> None:
        self.report(SqlError(State.SUCCESSFUL_COMPLETION, message), "notice")

    def report(self, notice: SqlError, level: str = "warning") -> None:
        wanted = MESSAGE_LEVELS.index(self.settings["client_min_messages"])
        if MESSAGE_LEVELS.index(level) >= wanted:
            self.client.send(backend.notice_response(notice, level.upper()))


def refuse_in_block(context: Context, verb: str) -> None:
    if context.transaction.in_block or context.write_buffer.steps:
        raise SqlError(
            State.ACTIVE_SQL_TRANSACTION,
            f"{verb} cannot run inside a transaction block",
            hint="Commit first, and send it by itself with autocommit on.",
        )
