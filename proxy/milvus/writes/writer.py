"""The single calls that writes are made of."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from proxy.catalog.capabilities import Capabilities, Feature
from proxy.catalog.schema import Collection, Field
from proxy.conditions.filters import one_of
from proxy.config import MilvusConfig
from proxy.errors import SqlError, State
from proxy.milvus import freshness
from proxy.milvus.engine import Engine
from proxy.milvus.protos import Message, common_pb, milvus_pb, new_request
from proxy.milvus.reads.reader import CollectionReader, Policy
from proxy.milvus.reads.scans import fetch
from proxy.milvus.requests import DEFAULT_PARTITION, Records, Source, joined, stored_fields
from proxy.milvus.translate.columns import fill_field
from proxy.milvus.translate.messages import Messages
from proxy.milvus.transport import Fault, MilvusError

WRITE_SECONDS = 300.0
MAX_REQUEST_BYTES = 16 << 20
_IN_DOUBT = (Fault.UNAVAILABLE, Fault.TIMED_OUT, Fault.OTHER)


class Writer:
    """Access to one collection. Its caller lets only one Writer at a time change it."""

    def __init__(
        self, engine: Engine, capabilities: Capabilities, config: MilvusConfig, table: Collection
    ) -> None:
        self._engine = engine
        self._config = config
        self._partitions: list[str] | None = None
        self.capabilities = capabilities
        self.applied = 0  # rows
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
        await self._send("Delete", messages.delete(one_of(self.table.key, keys)))

    async def _named_partitions(self) -> list[str]:
        if self._partitions is None:
            routed = any(each.partition_key for each in self.table.fields)
            names = [] if routed else await self._engine.partitions(self.table)
            self._partitions = [name for name in names if name != DEFAULT_PARTITION]
        return self._partitions

    async def _put(self, method: str, rows: Records, partition: str) -> None:
        request = new_request(
            method,
            collection_name=self.table.name,
            partition_name="" if partition == DEFAULT_PARTITION else partition,
            num_rows=rows.size,
        )
        for field in stored_fields(self.table):
            if self.capabilities.has(Feature.OWN_KEYS) or not field.auto_id:
                fill_field(request.fields_data.add(), field, rows[field.name])
        request = request.SerializeToString()  # measuring it would cost as much
        if rows.size > 1 and len(request) > MAX_REQUEST_BYTES:
            del request
            for half in range(rows.size // 2), range(rows.size // 2, rows.size):
                await self._put(method, rows.take(half), partition)
        else:
            await self._send(method, request)
            self.applied += rows.size

    async def _send(self, method: str, request: Message) -> None:
        table, transport = self.table, self._engine.transport
        tracked = await self._may_lag()
        try:
            reply = await transport.call(method, request, table.database, WRITE_SECONDS)
        except MilvusError as error:
            self._engine.forget(table.database, table.name)
            if error.fault not in _IN_DOUBT:
                raise
            raise SqlError(
                State.STATEMENT_COMPLETION_UNKNOWN,
                f"the outcome of a write is unknown: {error.message}",
                hint="It was not sent again. Look at the table before you repeat it.",
            ) from None
        if tracked:
            freshness.record_write(table, reply.timestamp)

    async def _may_lag(self) -> bool:
        """Whether reads may miss a write unless they name its timestamp. Strong ones never do."""
        table = self.table
        if self._config.consistency:
            return self._config.consistency != "Strong"
        if freshness.guarantee(table):
            return True
        request = milvus_pb.DescribeCollectionRequest(collection_name=table.name)
        reply = await self._engine.transport.ask(
            "DescribeCollection", request, table.database, WRITE_SECONDS
        )
        return bool(reply.consistency_level != common_pb.Strong)
