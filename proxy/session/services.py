"""What sessions share: with all others of this proxy, or with those of the same account."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol, TypeVar

from proxy.cache import Cache
from proxy.companion import Companion
from proxy.config import Config
from proxy.embedding import Models
from proxy.milvus import Engine
from proxy.session.coordinator import Coordinator

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Activity:
    """One connection, as pg_stat_activity shows it."""

    pid: int
    database: str
    user: str
    application: str
    client_host: str
    client_port: int
    connected: datetime
    query_start: datetime | None
    state: str
    query: str


class Peers(Protocol):
    """The proxy's connections, as far as one user may see and end them."""

    async def activity(self, user: str) -> list[Activity]: ...

    async def occupants(self, database: str) -> list[int]:
        """The pids of all connections to a database, whoever's they are."""

    async def signal(self, user: str, pid: int, *, terminate: bool) -> bool:
        """False if there is no such connection. Another user's is an error."""


@dataclass(frozen=True, slots=True)
class Services:
    config: Config
    companion: Companion
    peers: Peers
    coordinator: Coordinator
    models: Models


@dataclass(eq=False)
class Account:
    """One set of rights in Milvus. Whatever is cached under them lives here, and only here."""

    name: str
    engine: Engine
    plans: Cache[Any, Any]
    databases: frozenset[str] | None = None  # the only ones that it may know of
    _shared: dict[type, Any] = field(default_factory=dict)

    def shared(self, kind: type[_T]) -> _T:
        """The account's one instance of a route's cache."""
        if kind not in self._shared:
            self._shared[kind] = kind()
        instance: _T = self._shared[kind]
        return instance

    async def visible_databases(self) -> list[str]:
        existing = await self.engine.databases()
        return [name for name in existing if self.databases is None or name in self.databases]
