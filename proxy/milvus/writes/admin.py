"""The calls that change what a Milvus database holds. None that may have happened is sent again."""

import asyncio
from contextlib import suppress
from typing import Any

from proxy.catalog import layout, views
from proxy.catalog.capabilities import Feature
from proxy.catalog.schema import Collection, Index, Storage
from proxy.errors import SqlError
from proxy.milvus.engine import Engine
from proxy.milvus.protos import Message, as_dict, common_pb, milvus_pb, new_request
from proxy.milvus.translate import schemas
from proxy.milvus.translate.expressions import write_literal, write_name
from proxy.milvus.transport import Fault, MilvusError, Tolerating, outcome_unknown

_POLL_SECONDS = 0.1
_RELEASES = 10


class Admin:
    def __init__(self, engine: Engine, database: str) -> None:
        self._engine = engine
        self._database = database
        self.progress = "waiting for Milvus"  # in words, for whoever waits

    # Tables

    async def create(self, table: Collection, *, load: bool = True) -> None:
        """Make the table ready for searches, or leave nothing of it."""
        name = table.real_name
        await self._send("CreateCollection", schemas.create_request(table))
        try:
            for field in schemas.all_fields(table):
                if field.index:
                    await self._build(name, field.name, field.index)
            if load:
                await self.load(name)
        except BaseException:
            with suppress(SqlError):
                await self.drop(name)
            raise

    async def drop(self, table: str) -> None:
        await self._do("DropCollection", collection_name=table)

    async def rename(self, table: str, name: str) -> None:
        await self._do("RenameCollection", oldName=table, newName=name, newDBName=self._database)

    async def truncate(self, table: Collection) -> None:
        name, key = table.real_name, table.key
        if (await self._engine.capabilities()).has(Feature.TRUNCATE):
            await self._do("TruncateCollection", collection_name=name)
            return
        column, pivot = write_name(key), write_literal("" if key.storage is Storage.VARCHAR else 0)
        every = f"{column} >= {pivot} or {column} < {pivot}"
        try:
            await self._do("Delete", collection_name=name, expr=every, consistency_level="Strong")
        except MilvusError as error:
            # Milvus deletes page by page as it finds the rows, and checks its quotas for each.
            is_partial = error.fault in (Fault.RATE_LIMITED, Fault.OVERLOADED)
            raise outcome_unknown(error, "TRUNCATE") if is_partial else error from None

    async def alter(self, old: Collection, new: Collection) -> None:
        name, before = old.real_name, {each.name: each.index for each in old.fields}
        for field in new.fields:
            if field.name not in before:
                schema = schemas.field_schema(field).SerializeToString()
                await self._do("AddCollectionField", collection_name=name, schema=schema)
            elif _built(before[field.name]) != _built(field.index):
                await self._replace_index(name, field.name, before[field.name], field.index)
        recorded = common_pb.KeyValuePair(key=layout.PROPERTY, value=layout.record(new))
        await self._do("AlterCollection", collection_name=name, properties=[recorded])

    async def load(self, table: str) -> None:
        self.progress = f'loading "{table}"'
        await self._do("LoadCollection", collection_name=table)
        while await self._load_state(table) == common_pb.LoadStateLoading:
            reply = await self._ask("GetLoadingProgress", collection_name=table)
            self.progress = f'loading "{table}": {reply.progress}%'
            await asyncio.sleep(_POLL_SECONDS)

    async def release(self, table: str) -> None:
        await self._do("ReleaseCollection", collection_name=table)

    async def flush(self, table: str) -> None:
        self.progress = f'flushing "{table}"'
        reply = await self._do("Flush", collection_names=[table])
        asked = {
            "segmentIDs": reply.coll_segIDs[table].data,
            "flush_ts": reply.coll_flush_ts[table],
        }
        while not (await self._ask("GetFlushState", collection_name=table, **asked)).flushed:
            await asyncio.sleep(_POLL_SECONDS)

    async def estimate_rows(self, table: str) -> int:
        reply = await self._ask("GetCollectionStatistics", collection_name=table)
        return int(as_dict(reply.stats).get("row_count", -1))

    # Views

    async def create_view(self, view: Collection) -> None:
        await self._send("CreateCollection", schemas.create_view_request(view))

    async def replace_view(self, view: Collection) -> None:
        recorded = common_pb.KeyValuePair(key=views.PROPERTY, value=view.properties[views.PROPERTY])
        await self._do("AlterCollection", collection_name=view.name, properties=[recorded])

    # Partitions, aliases and databases

    async def create_partition(self, table: str, name: str) -> None:
        await self._do("CreatePartition", collection_name=table, partition_name=name)

    async def drop_partition(self, table: str, name: str) -> None:
        """Release a partition and drop it. Milvus drops none that is loaded."""
        await self._do("ReleasePartitions", collection_name=table, partition_names=[name])
        await self._do("DropPartition", collection_name=table, partition_name=name)

    async def set_alias(self, name: str, table: str, *, exists: bool) -> None:
        await self._do("AlterAlias" if exists else "CreateAlias", alias=name, collection_name=table)

    async def drop_alias(self, name: str) -> None:
        await self._do("DropAlias", alias=name)

    async def create_database(self) -> None:
        request = milvus_pb.CreateDatabaseRequest(db_name=self._database)
        await self._send("CreateDatabase", request, inside=False)

    async def drop_database(self) -> None:
        """Drop the database with all that is in it. Milvus itself drops only an empty one."""
        for table in (await self._ask("ShowCollections")).collection_names:
            for alias in await self._engine.aliases(self._database, table):
                await self.drop_alias(alias)
            await self.drop(table)
            self._engine.forget(self._database, table)
        request = milvus_pb.DropDatabaseRequest(db_name=self._database)
        await self._send("DropDatabase", request, inside=False)

    # Indexes

    async def _replace_index(
        self, table: str, column: str, old: Index | None, new: Index | None
    ) -> None:
        """Give a column another index. After a failure or a cancellation, put the old one back."""
        loaded = await self._load_state(table) != common_pb.LoadStateNotLoad
        try:
            await self._set_index(table, column, new)
        except BaseException:
            with suppress(SqlError):
                await self._set_index(table, column, old, wait=False)
                if loaded:
                    await self._do("LoadCollection", collection_name=table)
            raise
        if loaded:
            await self.load(table)

    async def _set_index(
        self, table: str, column: str, index: Index | None, *, wait: bool = True
    ) -> None:
        if present := await self._describe_index(table, column):
            await self._drop_index(table, column, present.index_name)
        if index:
            await self._build(table, column, index, wait=wait)

    async def _drop_index(self, table: str, column: str, name: str) -> None:
        for left in reversed(range(_RELEASES)):
            await self.release(table)
            try:
                await self._do(
                    "DropIndex", collection_name=table, field_name=column, index_name=name
                )
                return
            except MilvusError as error:
                if not left or "loaded" not in error.message:  # a reader has loaded it again
                    raise

    async def _build(self, table: str, column: str, index: Index, *, wait: bool = True) -> None:
        self.progress = building = f'building the index on "{column}"'
        await self._send("CreateIndex", schemas.index_request(table, column, index))
        while wait and (state := await self._describe_index(table, column)):
            if state.state == common_pb.Failed:
                raise MilvusError(Fault.OTHER, state.index_state_fail_reason)
            if state.state == common_pb.Finished:
                return
            self.progress = f"{building}: {state.indexed_rows} of {state.total_rows} rows"
            await asyncio.sleep(_POLL_SECONDS)

    async def _describe_index(self, table: str, column: str) -> Message | None:
        with Tolerating(Fault.NO_INDEX):
            reply = await self._ask("DescribeIndex", collection_name=table)
            return next((e for e in reply.index_descriptions if e.field_name == column), None)
        return None

    # Calls

    async def _load_state(self, table: str) -> int:
        return int((await self._ask("GetLoadState", collection_name=table)).state)

    async def _ask(self, method: str, **fields: Any) -> Message:
        return await self._engine.transport.look_up(method, self._database, **fields)

    async def _do(self, method: str, **fields: Any) -> Message:
        return await self._send(method, new_request(method, db_name=self._database, **fields))

    async def _send(self, method: str, request: Message, *, inside: bool = True) -> Message:
        database = self._database if inside else ""
        try:
            return await self._engine.transport.call(method, request, database)
        except MilvusError as error:
            raise outcome_unknown(error, method) if error.in_doubt else error from None


def _built(index: Index | None) -> object:
    """What Milvus knows of an index."""
    return index and (index.method, index.metric, dict(index.options))
