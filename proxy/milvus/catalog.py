"""What Milvus holds, with the descriptions of collections cached."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from proxy.catalog.schema import Collection, Index
from proxy.errors import SchemaChanged, SqlError
from proxy.milvus.protos import Message
from proxy.milvus.translate.schemas import collection_of, indexes_of
from proxy.milvus.transport import Fault, MilvusError, Transport

LIFETIME_SECONDS = 1.0
_MISSING = (Fault.NO_COLLECTION, Fault.NO_DATABASE, Fault.INVALID)  # INVALID: an impossible name

_Key = tuple[str, str]


@dataclass(slots=True)
class _Entry:
    collection: Collection
    refresh_at: float
    expires_at: float


class _Turns(asyncio.Lock):
    """The lock for fetching one description. An outage under it fails all who wait."""

    outage: MilvusError | None = None


class Catalog:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._entries: dict[_Key, _Entry] = {}
        self._locks: WeakValueDictionary[_Key, _Turns] = WeakValueDictionary()
        self._refreshes: set[asyncio.Task[None]] = set()
        self._forgotten = 0

    async def databases(self) -> list[str]:
        return list((await self.transport.look_up("ListDatabases")).db_names)

    async def collection_names(self, database: str) -> list[str]:
        """The names of a database's collections and aliases."""
        collections = await self.transport.look_up("ShowCollections", database)
        names = list(collections.collection_names)
        try:
            names += (await self.transport.look_up("ListAliases", database)).aliases
        except MilvusError as error:
            if error.fault is not Fault.FORBIDDEN:  # a privilege of its own, which readers may lack
                raise
        return sorted(names)

    async def partitions(self, collection: Collection) -> list[str]:
        reply = await self._ask("ShowPartitions", collection.database, collection.name)
        return list(reply.partition_names)

    async def collection(self, database: str, name: str) -> Collection | None:
        """A description up to a second old. It is the same object until the collection changes."""
        entry, now = self._entries.get((database, name)), time.monotonic()
        if entry is None or now >= entry.expires_at:
            return await self._refresh(database, name)
        if now >= entry.refresh_at:
            entry.refresh_at = entry.expires_at
            task = asyncio.create_task(self._refresh_quietly(database, name))
            self._refreshes.add(task)
            task.add_done_callback(self._refreshes.discard)
        return entry.collection

    def forget(self, database: str, name: str) -> None:
        """Expire a collection under all its names. The object is kept, in case nothing changed."""
        self._forgotten += 1
        for entry in self._entries.values():
            known = entry.collection
            if known.database == database and name in (
                known.name,
                known.name.lower(),
                known.real_name,
            ):
                entry.expires_at = 0.0

    async def verify(self, planned: Collection) -> None:
        """Raise SchemaChanged unless Milvus still describes the collection as planned."""
        database, name = planned.database, planned.name
        if await self._fetch(database, name) != planned:
            self.forget(database, name)
            raise SchemaChanged(name)

    async def close(self) -> None:
        for task in self._refreshes:
            task.cancel()
        await asyncio.gather(*self._refreshes, return_exceptions=True)
        await self.transport.close()

    async def _refresh(self, database: str, name: str) -> Collection | None:
        turns = self._locks.setdefault((database, name), _Turns())
        earlier = turns.outage
        async with turns:
            if (outage := turns.outage) and outage is not earlier:
                raise SqlError(outage.sqlstate, outage.message, hint=outage.hint)
            entry = self._entries.get((database, name))
            if entry and time.monotonic() < entry.expires_at:
                return entry.collection
            try:
                return await self._fetch(database, name)
            except MilvusError as error:
                if error.fault in (Fault.UNAVAILABLE, Fault.TIMED_OUT):
                    turns.outage = error
                raise

    async def _refresh_quietly(self, database: str, name: str) -> None:
        with suppress(SqlError):  # the entry expires, and the next statement meets the error
            await self._fetch(database, name)

    async def _fetch(self, database: str, name: str) -> Collection | None:
        forgotten = self._forgotten
        collection = await self._describe(database, name)
        previous = self._entries.pop((database, name), None)
        if collection is None:
            return None
        if previous and previous.collection == collection:
            collection = previous.collection
        now = time.monotonic()
        # The answer may be older than a change that came meanwhile.
        lifetime = LIFETIME_SECONDS if forgotten == self._forgotten else 0.0
        self._entries[database, name] = _Entry(collection, now + lifetime / 2, now + lifetime)
        return collection

    async def _describe(self, database: str, name: str) -> Collection | None:
        try:
            reply = await self._ask("DescribeCollection", database, name)
            indexes = await self._indexes(database, name)
        except MilvusError as error:
            if error.fault in _MISSING:
                return None
            raise
        collection = collection_of(database, name, reply, indexes)
        return replace(collection, is_shadowed=await self._is_shadowed(database, name))

    async def _is_shadowed(self, database: str, name: str) -> bool:
        if name == name.lower():
            return False
        try:
            await self._ask("DescribeCollection", database, name.lower())
        except MilvusError as error:
            if error.fault in (*_MISSING, Fault.FORBIDDEN):
                return False
            raise
        return True

    async def _indexes(self, database: str, name: str) -> dict[str, Index]:
        try:
            return indexes_of(await self._ask("DescribeIndex", database, name))
        except MilvusError as error:
            # Without the right to see the indexes, it is Milvus that checks the metric.
            if error.fault in (Fault.NO_INDEX, Fault.FORBIDDEN):
                return {}
            raise

    async def _ask(self, method: str, database: str, name: str) -> Message:
        return await self.transport.look_up(method, database, collection_name=name)
