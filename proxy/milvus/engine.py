"""One Milvus, as seen with one set of credentials."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from itertools import chain
from typing import Any

from proxy.catalog.capabilities import Capabilities
from proxy.conditions.filters import NEVER
from proxy.errors import SchemaChanged, SqlError, StartupError, State, suggest
from proxy.milvus.catalog import Catalog
from proxy.milvus.endpoint import Endpoint
from proxy.milvus.protos import common_pb
from proxy.milvus.reads.hybrid import hybrid
from proxy.milvus.reads.ranking import nearest
from proxy.milvus.reads.reader import CollectionReader, Policy
from proxy.milvus.reads.scans import count, scan
from proxy.milvus.requests import Batch, Count, Hybrid, Nearest, Read, Scan, Source
from proxy.milvus.transport import Fault, MilvusError, Transport
from proxy.milvus.versions import capabilities_of

_READS: dict[type, Callable[[CollectionReader, Any], AsyncGenerator[Batch, None]]] = {
    Hybrid: hybrid,
    Nearest: nearest,
    Scan: scan,
    Count: count,
}
_CONSISTENCY_LEVELS = ("Strong", "Session", "Bounded", "Eventually")
_OUT_OF_REACH = (Fault.UNAVAILABLE, Fault.TIMED_OUT, Fault.BAD_LOGIN, Fault.OVERLOADED)


class Engine(Catalog):
    """The catalog of a Milvus, with what its release can do and a way to read rows."""

    def __init__(
        self,
        endpoint: Endpoint,
        load_on_use: bool = False,
        consistency: str | None = None,
        window: int = 16384,
    ) -> None:
        self._policy = Policy(load_on_use, _consistency_level(consistency), window)
        super().__init__(Transport(endpoint))
        self._capabilities: Capabilities | None = None

    async def capabilities(self) -> Capabilities:
        if self._capabilities is None:
            reply = await self.transport.look_up("GetVersion")
            self._capabilities = capabilities_of(reply.version)
        return self._capabilities

    async def read(self, request: Read) -> AsyncGenerator[Batch, None]:
        """The rows, in batches that are never empty. SchemaChanged comes before any, or never."""
        capabilities = self._capabilities or await self.capabilities()
        collection = request.source.collection
        reader = CollectionReader(self.transport, capabilities, self._policy, request.source)
        batches, started = _READS[type(request)](reader, request), False
        if isinstance(request, Hybrid) and request.grouping:
            batches = _as_one(batches)
        try:
            first = await self._first(batches, request)
            if first is not None:
                started = True
                yield first
                async for batch in batches:
                    yield batch
        except SchemaChanged as change:
            self.forget(collection.database, collection.name)
            if started:
                raise SqlError(change.sqlstate, change.message, hint=change.hint) from None
            raise
        finally:
            await batches.aclose()

    async def _first(self, batches: AsyncGenerator[Batch, None], request: Read) -> Batch | None:
        """The first batch, once it is known to answer the request that was planned."""
        source = request.source
        try:
            first = await anext(batches, None)
            if source.partitions and _asks_nothing(request):
                await self._verify_partitions(source)
            return first
        except MilvusError as error:
            if error.fault not in _OUT_OF_REACH:
                await self.verify(source.collection)
                await self._verify_partitions(source)
            raise

    async def _verify_partitions(self, source: Source) -> None:
        known = await self.partitions(source.collection) if source.partitions else []
        for name in source.partitions:
            if name not in known:
                raise SqlError(
                    State.UNDEFINED_TABLE,
                    f'partition "{name}" of table "{source.collection.name}" does not exist',
                    hint=suggest(name, known),
                )


async def _as_one(batches: AsyncGenerator[Batch, None]) -> AsyncGenerator[Batch, None]:
    """LIMIT and OFFSET cut the rows of a grouped search, which must therefore come together."""
    if parts := [batch async for batch in batches]:
        columns = [list(chain(*each)) for each in zip(*(p.columns for p in parts), strict=True)]
        scores = [score for part in parts for score in part.scores]
        explanation = parts[0].explanation
        if explanation:
            rows = [row for part in parts if part.explanation for row in part.explanation.rows]
            explanation = replace(explanation, rows=rows)
        yield Batch(len(scores), columns, scores, explanation)


def _asks_nothing(request: Read) -> bool:
    return isinstance(request, Scan | Count) and request.filter == NEVER


def _consistency_level(name: str | None) -> int | None:
    if name is None:
        return None
    if name.capitalize() not in _CONSISTENCY_LEVELS:
        raise StartupError(f"consistency must be one of {', '.join(_CONSISTENCY_LEVELS)}")
    return int(common_pb.ConsistencyLevel.Value(name.capitalize()))
