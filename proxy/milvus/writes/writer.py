"""The single calls that writes are made of."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from proxy.catalog.capabilities import Capabilities, Feature
from proxy.catalog.schema import Collection, Field
from proxy.conditions.filters import one_of
from proxy.config import MilvusConfig
from proxy.milvus import freshness
from proxy.milvus.engine import Engine
from proxy.milvus.protos import Message, new_request
from proxy.milvus.reads.reader import CollectionReader, Policy
from proxy.milvus.reads.scans import fetch
from proxy.milvus.requests import DEFAULT_PARTITION, Records, Source, joined, stored_fields
from proxy.milvus.translate.columns import fill_field
from proxy.milvus.translate.messages import Messages
from proxy.milvus.translate.schemas import FILLER, FILLING
from proxy.milvus.transport import Fault, MilvusError, outcome_unknown

WRITE_SECONDS = 300.0
MAX_REQUEST_BYTES = 16 << 20


class Writer:
    """Access to one collection. Its caller lets only one Writer at a time change it."""

    def __init__(
        self, engine: Engine, capabilities: Capabilities, config: MilvusConfig, table: Collection
    ) -> None:
        self._engine = engine
        self._config = config
        self._partitions: list[str] | None = None
        self._denial: MilvusError | None = None  # of ShowPartitions
        self._max_bytes = MAX_REQUEST_BYTES  # less, once a server or a gateway has refused that
        self.capabilities = capabilities
        self.applied = 0  # rows
        self.has_written = False
        self.table = replace(table, name=table.real_name)

    async def fetch(
        self,
        keys: Sequence[Any],
        fields: Sequence[Field],
        partitions: tuple[str, ...] = (),
        *,
        newest: bool = False,
    ) -> Records:
        """The rows that have these keys. `newest` waits for the writes of all of Milvus's users."""
        config, names = self._config, [each.name for each in fields]
        consistency = "Strong" if newest else config.consistency
        policy = Policy(config.loads_on_use, consistency, config.window)
        source = Source(self.table, partitions, tuple(fields))
        reader = CollectionReader(self._engine.transport, self.capabilities, policy, source)
        parts = [Records.from_batch(names, batch) async for batch in fetch(reader, fields, keys)]
        return joined(parts, names)

    async def locate(self, keys: Sequence[Any]) -> dict[Any, str]:
        """The partitions of those rows that are not in the default one."""
        key, found = self.table.key, dict[Any, str]()
        for partition in await self._named_partitions():
            rows = await self.fetch(keys, [key], (partition,))
            found |= dict.fromkeys(rows[key.name], partition)
        if self._denial:  # the names are needed only if a row lies outside the default partition
            at_home = set((await self.fetch(keys, [key], (DEFAULT_PARTITION,)))[key.name])
            others = [each for each in keys if each not in at_home]
            if others and (await self.fetch(others, [key])).size:
                raise self._denial
        return found

    async def insert(self, rows: Records, partition: str) -> None:
        await self._put("Insert", rows, partition)

    async def overwrite(self, rows: Records, partition: str) -> None:
        """Replace whole rows. One that comes from another partition would leave a copy there."""
        keys = rows[self.table.key.name]
        places = await self.locate(keys)
        if moving := [key for key in keys if places.get(key, DEFAULT_PARTITION) != partition]:
            await self._remove(moving)
        await self._put("Upsert", rows, partition)

    async def delete(self, keys: Sequence[Any]) -> None:
        await self._remove(keys)
        self.applied += len(keys)

    async def _remove(self, keys: Sequence[Any]) -> None:
        messages = Messages(Source(self.table, (), ()), self.capabilities, None)
        request = messages.delete(one_of(self.table.key, keys)).SerializeToString()
        if not await self._send("Delete", request, len(keys)):
            await self._remove(keys[: len(keys) // 2])
            await self._remove(keys[len(keys) // 2 :])

    async def _named_partitions(self) -> list[str]:
        if self._partitions is None:
            routed = any(each.partition_key for each in self.table.fields)
            try:
                names = [] if routed else await self._engine.partitions(self.table)
            except MilvusError as error:
                if error.fault is not Fault.FORBIDDEN:
                    raise
                names, self._denial = [], error
            self._partitions = [name for name in names if name != DEFAULT_PARTITION]
        return self._partitions

    async def _put(self, method: str, rows: Records, partition: str) -> None:
        if await self._send(method, self._rows_request(method, rows, partition), rows.size):
            self.applied += rows.size
            return
        for half in range(rows.size // 2), range(rows.size // 2, rows.size):
            await self._put(method, rows.take(half), partition)

    def _rows_request(self, method: str, rows: Records, partition: str) -> Message:
        request = new_request(
            method,
            collection_name=self.table.name,
            partition_name="" if partition == DEFAULT_PARTITION else partition,
            num_rows=rows.size,
        )
        # An Insert must leave out an auto_id key, but an Upsert finds its row by it.
        has_key = method == "Upsert" or self.capabilities.has(Feature.OWN_KEYS)
        for field in stored_fields(self.table):
            if has_key or not field.auto_id:
                fill_field(request.fields_data.add(), field, rows[field.name])
        if self.table.has_filler:
            fill_field(request.fields_data.add(), FILLER, [FILLING] * rows.size)
        return request.SerializeToString()  # measuring it would cost as much

    async def _send(self, method: str, request: bytes, rows: int) -> bool:
        """Write the rows of a request. False if it is too large, and has to go in halves."""
        table = self.table
        if rows > 1 and len(request) > self._max_bytes:
            return False
        try:
            reply = await self._engine.transport.call(
                method, request, table.database, WRITE_SECONDS
            )
        except MilvusError as error:
            if error.fault is Fault.TOO_LARGE and rows > 1 and not error.in_doubt:
                self._max_bytes = len(request) * 3 // 4
                return False
            self._engine.forget(table.database, table.name)
            raise outcome_unknown(error, "a write") if error.in_doubt else error from None
        self.has_written = True
        freshness.record_write(table, reply.timestamp)
        return True
