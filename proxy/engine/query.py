"""Query: the rows that pass a filter, in key order, or their count."""

from collections.abc import Sequence

import numpy as np
from pymilvus.grpc_gen import milvus_pb2
from pymilvus.grpc_gen import schema_pb2 as types

from proxy.engine.calls import Message, Refusal, as_dict, is_on, unsupported, whole_number
from proxy.engine.catalog import Database
from proxy.engine.collection import NOTHING_FOUND, Collection
from proxy.engine.columns import Outputs
from proxy.engine.filters import Filter
from proxy.engine.segments import ROW_BITS, Part, Snapshot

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
    """Once there are enough rows, a further segment is read only up to the last of their keys."""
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
