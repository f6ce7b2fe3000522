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
from proxy.engine.collection import NOTHING_FOUND, Collection, timestamp
from proxy.engine.columns import Outputs, decode, fill_keys, members
from proxy.engine.definitions import Reply
from proxy.engine.filters import Filter
from proxy.engine.schema import DYNAMIC, PARTITION, Field, Schema
from proxy.engine.segments import NO_ROWS, ROW_BITS, Part, Snapshot, addresses_of, keys_of
from proxy.engine.storage import dense_column, filled

_LATER_OPTIONS = ("order_by_fields", "group_by_fields", "time_fields")
_FEWEST_ROWS_TRIED = 512


def options_of(pairs: Message) -> dict[str, str]:
    options = as_dict(pairs)
    for name in _LATER_OPTIONS:
        if options.get(name):
            raise unsupported(name)
    return options


class Read:
    """A query or a search, with the partitions and the snapshot that it sees."""

    def __init__(self, found: Collection, request: Message, options: dict[str, str]) -> None:
        self.collection, self.request, self.options = found, request, options
        self.partitions = found.searched(request.partition_names)
        self.is_paged = is_on(options.get("iterator"))
        current, version = found.snapshot(), request.guarantee_timestamp
        earlier = found.scans.resume(version, current) if self.is_paged else None
        self.snapshot = earlier or current
        self.version: int = version if earlier else 0  # names the scan that it goes on with


def query(found: Collection, request: Message) -> Message:
    options = options_of(request.query_params)
    if whole_number(options, "collection_id", 0) not in (0, found.record.id):
        raise Refusal(f"collection {found.name} has been dropped and made again")
    read = Read(found, request, options)
    snapshot, partitions, version = read.snapshot, read.partitions, read.version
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
    elif read.is_paged and not version:
        version = found.scans.begin(snapshot) if len(addresses) else NOTHING_FOUND
        if 0 < len(addresses) < limit:  # the proxy asks for no second page
            found.scans.end(version)
    reply.session_ts = version
    return reply


def matching(snapshot: Snapshot, where: Filter, partitions: Sequence[str]) -> np.ndarray:
    """The addresses of all rows that pass, in no order."""
    found = [
        where.select(e.segment, e.within(partitions)) if where.may_match(e.segment) else NO_ROWS
        for e in snapshot.parts
    ]
    where.finish()
    return addresses_of(found)


def _first(snapshot: Snapshot, where: Filter, partitions: Sequence[str], count: int) -> np.ndarray:
    """The first rows that pass, by key. With enough, later segments are read only that far."""
    addresses = keys = NO_ROWS
    for number, part in enumerate(snapshot.parts):
        segment, last = part.segment, keys[-1] if len(keys) >= count else None
        if (last is not None and segment.first > last) or not where.may_match(segment):
            continue
        start, stop = where.span(segment)
        if last is not None:
            stop = min(stop, int(segment.keys.searchsorted(last)))
        if len(rows := _first_of(part, where, partitions, range(start, stop), count)):
            keys = np.concatenate([keys, segment.keys[rows]])
            addresses = np.concatenate([addresses, rows + (number << ROW_BITS)])
            order = keys.argsort(kind="stable")[:count]
            addresses, keys = addresses[order], keys[order]
    where.finish()
    return addresses


def _first_of(
    part: Part, where: Filter, partitions: Sequence[str], span: range, count: int
) -> np.ndarray:
    live, found, start = part.within(partitions), [NO_ROWS], span.start
    step = len(span) if where.keys is not None else max(count, _FEWEST_ROWS_TRIED)
    while start < span.stop and sum(map(len, found)) < count:
        found.append(where.passing(part.segment, live, start, min(start + step, span.stop)))
        start, step = start + step, step * 4
    return np.concatenate(found)[:count]


Columns = dict[str, Any]


def insert(found: Collection, request: Message) -> Message:
    reply = _put(found, found.schema, request, _given(found, request))
    reply.insert_cnt = request.num_rows
    return reply


def upsert(found: Collection, request: Message) -> Message:
    if request.field_ops or request.HasField("write_condition"):
        raise unsupported("operations or conditions in an upsert")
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


def delete(found: Collection, request: Message) -> Reply:
    if not request.expr.strip():
        raise Refusal("a delete needs a filter")
    partitions = [request.partition_name] if request.partition_name else []
    with found.changing():
        found.check_partitions(*partitions)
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
        found.check_partitions(partition)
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
    number = int.from_bytes(md5(str(value).encode(), usedforsecurity=False).digest())
    return f"{lite.PARTITION_KEY_BUCKET_PREFIX}{number % lite.DEFAULT_NUM_PARTITIONS}"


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
