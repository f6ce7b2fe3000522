"""Query, Insert, Upsert and Delete: the calls that read and write rows by key or by filter.

A key exists once in a collection. So an insert replaces the row that has its key, in whatever
partition, where a server would keep both.
"""

from collections.abc import Sequence
from hashlib import md5
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from pymilvus.grpc_gen import milvus_pb2
from pymilvus.grpc_gen import schema_pb2 as types

from proxy.engine import lite
from proxy.engine.calls import Code, Message, Refusal, as_dict, is_on, unsupported, whole_number
from proxy.engine.catalog import Database
from proxy.engine.collection import NOTHING_FOUND, Collection, timestamp
from proxy.engine.columns import Outputs, decode, fill_keys, members
from proxy.engine.definitions import Reply
from proxy.engine.filters import Filter
from proxy.engine.schema import DYNAMIC, PARTITION, Field, Schema
from proxy.engine.segments import ROW_BITS, Part, Snapshot, keys_of
from proxy.engine.storage import dense_column, filled

_LATER_OPTIONS = ("order_by_fields", "group_by_fields", "time_fields")
_FEWEST_ROWS_TRIED = 512
_NONE = np.zeros(0, np.int64)


def refuse_later_options(options: dict[str, str]) -> None:
    for name in _LATER_OPTIONS:
        if options.get(name):
            raise unsupported(name)


def snapshot_for(found: Collection, request: Message, *, paged: bool) -> tuple[Snapshot, int]:
    """What a read sees. If it goes on with a scan, also the number of that scan's snapshot."""
    current, version = found.snapshot(), request.guarantee_timestamp
    earlier = found.scans.resume(version, current) if paged else None
    return (current, 0) if earlier is None else (earlier, version)


def query(database: Database, request: Message) -> Message:
    found, options = database.collection(request.collection_name), as_dict(request.query_params)
    refuse_later_options(options)
    if whole_number(options, "collection_id", 0) not in (0, found.record.id):
        raise Refusal(f"collection {found.name} has been dropped and made again")
    partitions, paged = found.searched(request.partition_names), is_on(options.get("iterator"))
    snapshot, version = snapshot_for(found, request, paged=paged)
    schema, timezone = snapshot.schema, found.timezone(options.get("timezone", ""))
    where = Filter(schema, request.expr, request.expr_template_values, timezone)
    limit, offset = whole_number(options, "limit", -1, -1), whole_number(options, "offset", 0)
    reply = milvus_pb2.QueryResults(collection_name=found.name, primary_field_name=schema.key.name)
    if [name.strip().lower() for name in request.output_fields] == ["count(*)"]:
        if limit >= 0:
            raise Refusal("count entities with pagination is not allowed")
        is_all = not (partitions or request.expr)
        data = reply.fields_data.add(field_name="count(*)", type=types.Int64)
        count = snapshot.size if is_all else len(matching(snapshot, where, partitions))
        data.scalars.long_data.data.append(count)
        reply.output_fields.append("count(*)")
        return reply
    if limit == 0 or (limit < 0 and not request.expr.strip()):
        raise Refusal("a query needs a filter or a limit, and a limit is at least 1")
    if any("(" in name for name in request.output_fields):
        raise unsupported("aggregates other than a lone count(*)")
    outputs = Outputs(schema, [schema.key.name, *request.output_fields])
    depth = offset + limit if limit > 0 else snapshot.size
    addresses = _first(snapshot, where, partitions, depth)[offset:]
    outputs.fill(reply.fields_data, snapshot, addresses)
    reply.output_fields.extend(outputs.names)
    if version and not len(addresses):
        found.scans.end(version)
    elif paged and not version:
        version = found.scans.begin(snapshot) if len(addresses) else NOTHING_FOUND
    reply.session_ts = version
    return reply


def matching(snapshot: Snapshot, where: Filter, partitions: Sequence[str]) -> np.ndarray:
    """The addresses of all rows that pass, in no order."""
    found = [
        where.select(part.segment, part.within(partitions)) + (number << ROW_BITS)
        for number, part in enumerate(snapshot.parts)
        if where.may_match(part.segment)
    ]
    where.finish()
    return np.concatenate([_NONE, *found])


def _first(snapshot: Snapshot, where: Filter, partitions: Sequence[str], count: int) -> np.ndarray:
    """The first rows that pass, by key. With enough, later segments are read only that far."""
    addresses, keys = _NONE, None
    for number, part in enumerate(snapshot.parts):
        segment, last = part.segment, keys[-1] if keys is not None and len(keys) >= count else None
        if (last is not None and segment.first > last) or not where.may_match(segment):
            continue
        start, stop = where.span(segment)
        if last is not None:
            stop = min(stop, int(segment.keys.searchsorted(last)))
        if not len(rows := _first_of(part, where, partitions, range(start, stop), count)):
            continue
        if keys is None:
            addresses, keys = rows + (number << ROW_BITS), segment.keys[rows]
            continue
        keys = np.concatenate([keys, segment.keys[rows]])
        order = keys.argsort(kind="stable")[:count]
        addresses, keys = (
            np.concatenate([addresses, rows + (number << ROW_BITS)])[order],
            keys[order],
        )
    where.finish()
    return addresses


def _first_of(
    part: Part, where: Filter, partitions: Sequence[str], span: range, count: int
) -> np.ndarray:
    live, found, start = part.within(partitions), [_NONE], span.start
    step = len(span) if where.keys is not None else max(count, _FEWEST_ROWS_TRIED)
    while start < span.stop and sum(map(len, found)) < count:
        found.append(where.passing(part.segment, live, start, min(start + step, span.stop)))
        start, step = start + step, step * 4
    return np.concatenate(found)[:count]


Columns = dict[str, Any]


def insert(database: Database, request: Message) -> Message:
    found = database.collection(request.collection_name)
    reply = _put(found, found.schema, request, _given(found, request))
    reply.insert_cnt = request.num_rows
    return reply


def upsert(database: Database, request: Message) -> Message:
    if request.field_ops or request.HasField("write_condition"):
        raise unsupported("operations or conditions in an upsert")
    found = database.collection(request.collection_name)
    schema, given = found.schema, _given(found, request)
    if schema.key.name not in given:
        raise Refusal(f"an upsert needs the primary key {schema.key.name}")
    if request.partial_update:
        with found.changing():
            reply = _put(found, schema, request, _merged(found, given, request))
    else:
        reply = _put(found, schema, request, given)
    reply.upsert_cnt = request.num_rows
    return reply


def delete(database: Database, request: Message) -> Reply:
    found = database.collection(request.collection_name)
    if not request.expr.strip():
        raise Refusal("a delete needs a filter")
    partitions = [request.partition_name] if request.partition_name else []
    with found.changing():
        for name in partitions:
            found.check_partition(name)
        where = Filter(found.schema, request.expr, request.expr_template_values, found.timezone())
        addresses = matching(found.snapshot(), where, partitions)
        found.delete(addresses)
    # A server does not look for keys that are listed, and counts them all.
    counted = where.keys if where.keys is not None and where.is_only_keys else addresses
    return {"delete_cnt": len(counted), "timestamp": timestamp()}


def _given(found: Collection, request: Message) -> Columns:
    schema, timezone, columns = found.schema, found.timezone(), {}
    if request.schema_timestamp not in (0, found.record.revision):
        raise Refusal("collection schema mismatch", Code.SCHEMA_MISMATCH)
    if request.num_rows < 1:
        raise Refusal("num_rows should be greater than 0")
    for data in request.fields_data:
        field = schema.field(DYNAMIC if data.is_dynamic else data.field_name)
        if field.name in schema.functions:
            raise Refusal(f"field {field.name} is the output of a function")
        columns[field.name] = decode(schema, field, data, request.num_rows, timezone)
    return columns


def _put(found: Collection, schema: Schema, request: Message, columns: Columns) -> Message:
    size, key = request.num_rows, schema.key
    if schema.auto_id and key.name not in columns:
        keys = pa.array(np.arange(size) + timestamp(size))
        columns[key.name] = keys.cast(pa.string()) if key.type == types.VarChar else keys
    for name, field in schema.fields.items():
        if name not in columns and name not in schema.functions:
            columns[name] = _missing(schema, field, size)
    for name, function in schema.functions.items():
        text = function.input_field_names[0]
        if name in schema.bm25:
            columns[name] = schema.vocabulary(text).vectors(columns[text])
        else:
            columns[name] = _embedded(schema, name, columns[text].tolist())
    partition = request.partition_name or lite.DEFAULT_PARTITION
    if schema.partition_key:
        if partition != lite.DEFAULT_PARTITION:
            raise Refusal("a partition cannot be named where a partition key picks it")
        columns[PARTITION] = pa.array(map(_bucket, columns[schema.partition_key].tolist()))
    with found.changing():
        found.check_partition(partition)
        columns.setdefault(PARTITION, pa.repeat(partition, size))
        found.put(schema, columns, size)
    reply = milvus_pb2.MutationResult(succ_index=range(size), timestamp=timestamp())
    fill_keys(reply.IDs, key, columns[key.name].tolist())
    return reply


def _missing(schema: Schema, field: Field, size: int) -> pa.Array:
    if field.default is None and not field.nullable:
        raise Refusal(f"field {field.name} has no value, no default, and is not nullable")
    return filled(schema, field, size)


def _bucket(value: object) -> str:
    """The partition for a value of the partition key, as Lite picks it."""
    digest = md5(str(value).encode(), usedforsecurity=False).digest()
    return (
        f"{lite.PARTITION_KEY_BUCKET_PREFIX}{int.from_bytes(digest) % lite.DEFAULT_NUM_PARTITIONS}"
    )


def _embedded(schema: Schema, name: str, texts: list[str | None]) -> pa.Array:
    if not all(texts):
        raise Refusal(f"the text that field {name} is computed from is empty")
    vectors = np.array(schema.embedders[name].embed_documents(texts), "<f4")
    if vectors.shape != (len(texts), schema.fields[name].width):
        raise Refusal(f"the model's vectors do not have the dimension of field {name}")
    return dense_column(vectors)


def _merged(found: Collection, given: Columns, request: Message) -> Columns:
    """A partial update's columns, with the rest of the rows that are there."""
    schema, snapshot, size = found.schema, found.snapshot(), request.num_rows
    keys = keys_of(given[schema.key.name])
    addresses = snapshot.find(np.unique(keys))
    known = {key: place for place, key in enumerate(snapshot.keys_at(addresses).tolist())}
    places = pa.array([known.get(key, len(known)) for key in keys.tolist()])
    old, has_new = snapshot.take(addresses, schema.arrow.names), not known.keys() >= set(keys)
    columns = {}
    for name, field in schema.fields.items():
        if name not in schema.functions and (name not in given or name == DYNAMIC):
            new = [_missing(schema, field, 1).cast(old[name].type)] if has_new else []
            columns[name] = pa.concat_arrays([old[name], *new]).take(places)
    if DYNAMIC in given:
        pairs = zip(columns[DYNAMIC].tolist(), given[DYNAMIC].tolist(), strict=True)
        merged = (msgspec.json.encode(members(was) | members(now)) for was, now in pairs)
        given = given | {DYNAMIC: pa.array(merged, pa.string(), size=size)}
    if not (request.partition_name or schema.partition_key):
        homes = [old[PARTITION], pa.array([lite.DEFAULT_PARTITION])]
        columns[PARTITION] = pa.concat_arrays(homes).take(places)
    return columns | given
