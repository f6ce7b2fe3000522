"""The calls that change what a Milvus database holds. None that may have happened is sent again."""

import asyncio
import re
from contextlib import suppress
from typing import Any

from proxy.catalog import layout, views
from proxy.catalog.capabilities import Feature
from proxy.catalog.schema import Collection, Index, Storage
from proxy.errors import SqlError, State, not_supported
from proxy.milvus import freshness
from proxy.milvus.engine import Engine
from proxy.milvus.protos import Message, as_dict, common_pb, milvus_pb, new_request
from proxy.milvus.translate import schemas
from proxy.milvus.translate.expressions import write_literal, write_name
from proxy.milvus.transport import Fault, MilvusError, Tolerating, outcome_unknown

_POLL_SECONDS = 0.1
_RELEASES = 10
_DEFAULT_GROUP = "__default_resource_group"
# Refusals that only their words tell apart. A server's limits are its own settings.
_REFUSALS = {
    re.compile(
        r"should be limited to|has reached the maximum|exceeds max configuration|invalid dimension"
    ): (State.PROGRAM_LIMIT_EXCEEDED, None),
    re.compile(r"system field|is keyword in milvus"): (State.INVALID_NAME, "Choose another name."),
    re.compile(r"associated aliases"): (State.DEPENDENT_OBJECTS_STILL_EXIST, "Drop those first."),
    re.compile(r"there is no vector index"): (State.OBJECT_NOT_IN_PREREQUISITE_STATE, None),
}

_Placement = dict[str, Any]  # the fields of a LoadCollection that say where the replicas go


class Admin:
    def __init__(self, engine: Engine, database: str) -> None:
        self._engine = engine
        self._database = database
        self.progress = "waiting for Milvus"  # in words, for whoever waits
        self.fence = ""  # the key of the claim under which it changes anything

    # Tables

    async def create(self, table: Collection, *, load: bool = True) -> None:
        """Make the table ready for searches, or leave nothing of it."""
        name = table.real_name
        await self._send("CreateCollection", schemas.create_request(table))
        try:
            await self._verify(table)
            for field in schemas.all_fields(table):
                if field.index:
                    await self._build(name, field.name, field.index)
            if load:
                await self._load(name, {})
        except BaseException:
            with suppress(SqlError):
                await self.drop(name)
            raise

    async def _verify(self, table: Collection) -> None:
        reply = await self._ask("DescribeCollection", collection_name=table.real_name)
        described = schemas.collection_of(self._database, table.real_name, reply, {})
        if lost := next(schemas.what_was_lost(table, described), None):
            version = (await self._engine.capabilities()).version
            raise not_supported(f"Milvus {version} did not keep {lost}, so the table was not made")

    async def drop(self, table: str) -> None:
        await self._do("DropCollection", collection_name=table)

    async def rename(self, table: str, name: str) -> None:
        await self._do("RenameCollection", oldName=table, newName=name, newDBName=self._database)

    async def truncate(self, table: Collection) -> None:
        name = table.real_name
        if (await self._engine.capabilities()).has(Feature.TRUNCATE):
            await self._do("TruncateCollection", collection_name=name)
        elif await self._placement(name) is not None:
            await self._delete_all(table)
        else:  # Milvus finds the rows to delete by a query, which needs them loaded
            try:
                await self._load(name, {})
                await self._delete_all(table)
            finally:
                with suppress(SqlError):
                    await self.release(name)

    async def _delete_all(self, table: Collection) -> None:
        key = table.key
        column, pivot = write_name(key), write_literal("" if key.storage is Storage.VARCHAR else 0)
        every = f"{column} >= {pivot} or {column} < {pivot}"
        try:
            reply = await self._do(
                "Delete", collection_name=table.real_name, expr=every, consistency_level="Strong"
            )
        except MilvusError as error:
            # Milvus deletes page by page as it finds the rows, and checks its quotas for each.
            is_partial = error.fault in (Fault.RATE_LIMITED, Fault.OVERLOADED)
            raise outcome_unknown(error, "TRUNCATE") if is_partial else error from None
        if not reply.timestamp:  # older releases give none for a delete by a filter
            reply = await self._engine.transport.look_up("AllocTimestamp")
        freshness.record_write(table.database, table.real_name, reply.timestamp)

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
        await self._load(table, await self._placement(table) or {})

    async def _load(self, table: str, placement: _Placement) -> None:
        self.progress = f'loading "{table}"'
        await self._do("LoadCollection", collection_name=table, **placement)
        while (state := await self._load_state(table)) == common_pb.LoadStateLoading:
            reply = await self._ask("GetLoadingProgress", collection_name=table)
            self.progress = f'loading "{table}": {reply.progress}%'
            await asyncio.sleep(_POLL_SECONDS)
        if state != common_pb.LoadStateLoaded:
            raise MilvusError(Fault.NOT_LOADED, f'Milvus gave up loading "{table}", or released it')

    async def _placement(self, table: str) -> _Placement | None:
        """How the table is loaded, or None. A load that does not repeat it would undo it."""
        if await self._load_state(table) == common_pb.LoadStateNotLoad:
            return None
        with Tolerating(Fault.UNSUPPORTED, Fault.FORBIDDEN, Fault.NOT_LOADED):
            replicas = (await self._ask("GetReplicas", collection_name=table)).replicas
            groups = [each.resource_group_name or _DEFAULT_GROUP for each in replicas]
            if groups != [_DEFAULT_GROUP]:
                named = groups if len(set(groups)) > 1 else groups[:1]
                return {"replica_number": len(groups), "resource_groups": named}
        return {}

    async def _load_again(self, table: str, placement: _Placement | None) -> None:
        """Start to load the table as it was before a change that failed."""
        if placement is not None:
            with suppress(SqlError):
                await self._do("LoadCollection", collection_name=table, **placement)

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
        placement = await self._placement(table)
        try:
            await self._do("ReleasePartitions", collection_name=table, partition_names=[name])
            await self._do("DropPartition", collection_name=table, partition_name=name)
        except BaseException:
            await self._load_again(table, placement)  # or reads would pass over the partition
            raise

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
        placement = await self._placement(table)
        try:
            await self._set_index(table, column, new)
        except BaseException:
            with suppress(SqlError):
                await self._set_index(table, column, old, wait=False)
            await self._load_again(table, placement)
            raise
        if placement is not None:
            await self._load_new_index(table, placement)

    async def _load_new_index(self, table: str, placement: _Placement) -> None:
        try:
            await self._load(table, placement)
        except MilvusError as error:
            if "can't change the index" not in error.message:  # as older releases say while loaded
                raise
            await self.release(table)
            await self._load(table, placement)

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
        fenced = await self._engine.fenced(method, request.SerializeToString(), self.fence)
        try:
            return await self._engine.transport.call(method, fenced, database)
        except MilvusError as error:
            if error.in_doubt:
                raise outcome_unknown(error, method) from None
            for words, (sqlstate, hint) in _REFUSALS.items():
                if words.search(error.message):
                    error.sqlstate, error.hint = sqlstate, hint
            raise


def _built(index: Index | None) -> object:
    """What Milvus knows of an index."""
    return index and (index.method, index.metric, dict(index.options))
