"""All that a running statement may know of its session."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field

from proxy.catalog.schema import Collection
from proxy.errors import SqlError, State
from proxy.milvus.requests import Batch, Read
from proxy.session.locks import Locks
from proxy.session.nuls import StoredNuls
from proxy.session.state import SessionState
from proxy.session.workspace import Temporaries, Workspace
from proxy.session.write_buffer import WriteBuffer


@dataclass(eq=False, slots=True)
class Context(SessionState):
    write_buffer: WriteBuffer = field(init=False)
    locks: Locks = field(init=False)
    temporaries: Temporaries = field(init=False)
    workspace: Workspace = field(init=False)
    nuls: StoredNuls = field(init=False)
    open_cursors: Callable[[], Sequence[dict[str, object]]] = list  # the rows of pg_cursors
    query: str = ""  # the text of the statement under way
    consulted: dict[str, Collection] = field(default_factory=dict)  # by the plan under way

    def __post_init__(self) -> None:
        self.write_buffer, self.locks = WriteBuffer(self), Locks(self)
        self.temporaries, self.nuls = Temporaries(), StoredNuls(self.notice)
        self.workspace = Workspace(self, self.temporaries)

    async def collection(self, name: str) -> Collection | None:
        """A table as this session sees it, its uncommitted definitions included."""
        if name in self.write_buffer.tables:
            return self.write_buffer.tables[name]
        return await self.engine.collection(self.database, name)

    async def collection_names(self) -> list[str]:
        buffered = self.write_buffer.tables
        names = await self.engine.collection_names(self.database)
        stored = [name for name in names if name not in buffered]
        return stored + [name for name, table in buffered.items() if table]

    def read(self, request: Read) -> AsyncGenerator[Batch, None]:
        """Rows from Milvus, with this transaction's uncommitted changes laid over them."""
        buffer = self.write_buffer
        return (buffer if buffer.pending or buffer.target else self.engine).read(request)


def refuse_in_block(context: Context, verb: str) -> None:
    if context.transaction.in_block or context.write_buffer.pending:
        raise SqlError(
            State.ACTIVE_SQL_TRANSACTION,
            f"{verb} cannot run inside a transaction block",
            hint="Commit first, and send it by itself with autocommit on.",
        )
