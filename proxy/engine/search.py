"""Search and HybridSearch: each branch finds its candidates here, and Lite's code fuses them."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pymilvus.grpc_gen import common_pb2, milvus_pb2
from pymilvus.grpc_gen import schema_pb2 as types

from proxy.engine import lite, scores
from proxy.engine.calls import Message, Refusal, heartbeat, is_on, unsupported, whole_number
from proxy.engine.collection import Collection
from proxy.engine.columns import Outputs, encode, fill_keys, floats_of, sparse_column
from proxy.engine.definitions import metrics_of
from proxy.engine.filters import Filter, json_column
from proxy.engine.rows import Read, options_of
from proxy.engine.schema import DYNAMIC, SPARSE, Field, Schema
from proxy.engine.segments import Segment, Snapshot, addresses_of
from proxy.engine.terms import ENTRY

_INTEGERS = (types.Int8, types.Int16, types.Int32, types.Int64)
_GROUPABLE = (*_INTEGERS, types.Bool, types.VarChar, types.Timestamptz)
_DECAYABLE = (*_INTEGERS, types.Float, types.Double, types.Timestamptz)
_ADDRESS, _GROUP = "$address", "$group"  # columns for Lite's fusion; no field has such a name


class Hits(NamedTuple):
    addresses: np.ndarray
    scores: np.ndarray

    def take(self, places: Any) -> "Hits":
        return Hits(self.addresses[places], self.scores[places])


@dataclass(frozen=True, slots=True)
class _Grouping:
    name: str
    size: int
    strict: bool

    @classmethod
    def of(cls, schema: Schema, options: dict[str, str]) -> "_Grouping | None":
        if not (name := options.get("group_by_field")):
            return None
        if options.get("rank_group_scorer", "max") != "max" or "[" in name:
            raise unsupported("grouping by a JSON path, or scoring a group other than by its best")
        is_dynamic = name not in schema.fields and DYNAMIC in schema.fields
        if not is_dynamic and schema.field(name).type not in _GROUPABLE:
            raise Refusal(f"unsupported data type for group by: field {name}")
        size = whole_number(options, "group_size", 1, 1)
        return cls(name, size, is_on(options.get("strict_group_size")))

    def labels(self, snapshot: Snapshot, addresses: np.ndarray) -> list[Any]:
        def column(segment: Segment) -> pa.Array:
            if self.name in snapshot.schema.fields:
                return segment.rows[self.name]
            values = json_column(segment, DYNAMIC, (self.name,)).values
            return segment.derived((_GROUP, self.name), lambda: pa.array(map(repr, values)))

        return snapshot.values_at(addresses, column)


class _Branch:
    """One SearchRequest, alone or in a hybrid search."""

    def __init__(self, read: Read, request: Message, options: dict[str, str]) -> None:
        found, schema = read.collection, read.snapshot.schema
        self._snapshot, self._partitions, self._options = read.snapshot, read.partitions, options
        if request.function_chains or request.HasField("highlighter") or request.HasField("ids"):
            raise unsupported("function chains, highlighting, or a search by keys")
        self._field = field = _searched_field(schema, options.get("anns_field", ""))
        index = next((e for e in found.record.indexes.values() if e.field == field.name), None)
        self._index_options = index.options if index else {}
        tuning = json.loads(options.get("params") or "{}") | options
        metrics = (index.metric,) if index else metrics_of(schema, field)
        self.metric = str(tuning.get("metric_type") or metrics[0]).upper()
        if self.metric not in metrics:
            raise Refusal(f"metric type not match: [expected={metrics[0]}][actual={self.metric}]")
        self._sign = 1 if self.metric in scores.DISTANCES else -1
        self._ring = _ring(tuning, self._sign)
        self.is_paged = is_on(options.get("search_iter_v2"))
        self.limit = whole_number(options, "topk", 0, 1)
        given = common_pb2.PlaceholderGroup.FromString(request.placeholder_group).placeholders
        if len(given) != 1 or not given[0].values:
            raise Refusal("a search needs a query")
        self._kind, self.queries = given[0].type, given[0].values
        timezone = found.timezone(options.get("timezone") or read.options.get("timezone", ""))
        self._where = Filter(schema, request.dsl, request.expr_template_values, timezone)
        self._kept: list[np.ndarray] | None = None

    def best(self, query: bytes, count: int, grouping: _Grouping | None) -> Hits:
        """The best `count` rows, or the rows of so many groups. Ties go to the lower key."""
        with np.errstate(all="ignore"):
            scored = list(self._scored(query))
            values = np.concatenate([np.zeros(0), *(each for _, each in scored)], dtype=np.float32)
        hits = Hits(addresses_of(rows for rows, _ in scored), values)
        if self._ring:
            distances = self._sign * hits.scores
            hits = hits.take((distances >= self._ring[0]) & (distances < self._ring[1]))
        if self.is_paged:
            return self._page(hits, count)
        return self._grouped(hits, count, grouping) if grouping else self._top(hits, count)

    def _chosen(self) -> list[np.ndarray]:
        """The rows of each segment that pass. They are kept only if a further query needs them."""
        if (chosen := self._kept) is None:
            chosen = []
            for part in self._snapshot.parts:
                live = _with_vector(part.segment, self._field, part.within(self._partitions))
                chosen.append(self._where.select(part.segment, live))
            self._where.finish()
            self._kept = chosen if len(self.queries) > 1 else None
        return chosen

    def _scored(self, query: bytes) -> scores.Scored:
        snapshot, schema, field = self._snapshot, self._snapshot.schema, self._field
        is_text = self._kind == common_pb2.VarChar and field.name in schema.functions
        if not is_text and (self._kind != field.type or field.name in schema.bm25):
            raise Refusal(f"the query's type does not fit field {field.name}")
        if field.name in schema.bm25:
            terms = schema.vocabulary(schema.bm25[field.name]).query(query.decode())
            k1 = float(self._index_options.get("bm25_k1", scores.K1))
            b = float(self._index_options.get("bm25_b", scores.B))
            return scores.bm25(snapshot, field.name, terms, self._chosen(), k1, b)
        if field.type == SPARSE:
            sparse_column(field, [query])
            weights = dict(np.frombuffer(query, ENTRY).tolist())
            return scores.inner_products(snapshot, field.name, weights, self._chosen())
        if is_text:
            vector = schema.embedders[field.name].embed_query(query.decode())
            query = np.array(vector, "<f4").tobytes()
        if len(vectors := floats_of(field, query)) != 1:
            raise Refusal(f"vector dimension mismatch in field {field.name}")
        return scores.dense(snapshot, field.name, self.metric, vectors[0], self._chosen())

    def _top(self, hits: Hits, count: int) -> Hits:
        distances = self._sign * hits.scores  # NaN sorts last
        if count < len(distances):
            places = (~(distances > np.partition(distances, count - 1)[count - 1])).nonzero()[0]
            hits, distances = hits.take(places), distances[places]
        by_key = self._snapshot.keys_at(hits.addresses).argsort()
        return hits.take(by_key[distances[by_key].argsort(kind="stable")[:count]])

    def _page(self, hits: Hits, count: int) -> Hits:
        """An iterator's page, with all rows that tie, as the next starts past its last score."""
        after = np.float32(self._options.get("search_iter_last_bound", -self._sign * np.inf))
        hits = hits.take(self._sign * hits.scores > self._sign * after)
        if count < len(distances := self._sign * hits.scores):
            count = int((distances <= np.partition(distances, count - 1)[count - 1]).sum())
        return self._top(hits, count)

    def _grouped(self, hits: Hits, groups: int, grouping: _Grouping) -> Hits:
        """Go down the ranking until all groups are found or, if strict, until they are full."""
        depth = 4 * groups * grouping.size
        while True:
            heartbeat()
            best, taken, kept = self._top(hits, depth), Counter[Any](), []
            for place, label in enumerate(grouping.labels(self._snapshot, best.addresses)):
                if taken[label] < grouping.size and (label in taken or len(taken) < groups):
                    taken[label] += 1
                    kept.append(place)
                is_full = len(kept) == groups * grouping.size
                if len(taken) == groups and (is_full or not grouping.strict):
                    return best.take(kept)
            if depth >= len(hits.scores):
                return best.take(np.array(kept, np.int64))
            depth *= 8


def _searched_field(schema: Schema, name: str) -> Field:
    vectors = [each for each in schema.fields.values() if each.is_vector]
    if not name and len(vectors) > 1:
        raise Refusal("multiple anns_fields exist, please specify a anns_field in search_params")
    if (field := schema.field(name) if name else vectors[0]) not in vectors:
        raise Refusal(f"field {name} is not a vector field")
    return field


def _with_vector(segment: Segment, field: Field, live: np.ndarray) -> np.ndarray:
    if not (field.nullable and (column := segment.rows[field.name]).null_count):
        return live
    mask: np.ndarray = live & column.is_valid().to_numpy(zero_copy_only=False)
    return mask


def _ring(tuning: dict[str, Any], sign: int) -> tuple[np.float32, np.float32] | None:
    """The bounds of a range search, if it is one: near <= sign * score < far."""
    if "radius" not in tuning:
        if "range_filter" in tuning:
            raise Refusal("range_filter needs a radius")
        return None
    with np.errstate(over="ignore"):
        near = sign * np.float32(tuning.get("range_filter", -sign * np.inf))
        far = sign * np.float32(tuning["radius"])
    if not near < far:
        raise Refusal(f"range_filter must be {'less' if sign > 0 else 'greater'} than radius")
    return near, far


class _Fusion:
    def __init__(self, read: Read, metrics: list[str], limit: int) -> None:
        snapshot, options = read.snapshot, read.options
        self._snapshot, self._grouping = snapshot, _Grouping.of(snapshot.schema, options)
        self._inputs, params = _reranker(read.request, options)
        if params.get("reranker") not in ("rrf", "weighted", "decay"):
            raise unsupported(f"the reranker {params.get('reranker')}")
        for name in self._inputs:
            if snapshot.schema.field(name).type not in _DECAYABLE:
                raise Refusal(f"decay input field {name} must be numeric")
        window = {"limit": limit, "offset": whole_number(options, "offset", 0)}
        if self._grouping:
            window |= {"group_by_field": _GROUP, "group_size": self._grouping.size}  # type: ignore[dict-item]
        function = SimpleNamespace(params=params, input_field_names=self._inputs)
        try:
            self._chain = lite.fusion_chain(function, window, metrics)
        except (KeyError, TypeError) as error:
            raise Refusal(f"invalid parameters of the reranker: {error}") from None
        # A server's linear decay stays level beyond one scale, where Lite's falls on to 0.
        self._slope: tuple[float, float] | None = None
        if params.get("function") == "linear":
            reach = params.get("offset", 0) + params["scale"]
            self._slope = params["origin"] - reach, params["origin"] + reach

    def fuse(self, branches: list[Hits]) -> Hits:
        frames = [lite.DataFrame([self._rows(hits)]) for hits in branches]
        fused = self._chain.execute(*frames).chunk(0)
        addresses = np.array([row[_ADDRESS] for row in fused], np.int64)
        return Hits(addresses, np.array([row[lite.SCORE_FIELD] for row in fused], np.float32))

    def _rows(self, hits: Hits) -> list[dict[str, Any]]:
        heartbeat()
        snapshot, addresses = self._snapshot, hits.addresses
        columns = snapshot.keys_at(addresses).tolist(), hits.scores.tolist(), addresses.tolist()
        rows = [
            {lite.ID_FIELD: key, lite.SCORE_FIELD: score, _ADDRESS: address}
            for key, score, address in zip(*columns, strict=True)
        ]
        further = {_GROUP: self._grouping.labels(snapshot, addresses)} if self._grouping else {}
        for name in self._inputs:
            column = snapshot.take(addresses, [name])[name]
            is_time = pa.types.is_timestamp(column.type)  # which decays by the microsecond
            values = (column.view(pa.int64()) if is_time else column).tolist()
            if self._slope:
                low, high = self._slope
                values = [None if each is None else min(max(each, low), high) for each in values]
            further[name] = values
        for name, values in further.items():
            for row, value in zip(rows, values, strict=True):
                row[name] = value
        return rows


def _reranker(request: Message, options: dict[str, str]) -> tuple[list[str], dict[str, Any]]:
    """The fields that it reads, and its parameters."""
    functions = request.function_score.functions
    if not functions:
        given = json.loads(options.get("params") or "{}")
        return [], {"norm_score": True, **given, "reranker": options.get("strategy", "rrf")}
    if len(functions) > 1:
        raise unsupported("several rerankers in one search")
    params = {each.key: each.value for each in functions[0].params}
    for key, text in params.items():
        with suppress(ValueError):
            params[key] = json.loads(text.lower())
    return list(functions[0].input_field_names), params


def search(found: Collection, request: Message) -> Message:
    read = Read(found, request, options_of(request.search_params))
    snapshot, options, branch = read.snapshot, read.options, _Branch(read, request, read.options)
    grouping, offset = _Grouping.of(snapshot.schema, options), whole_number(options, "offset", 0)
    results = [branch.best(each, branch.limit + offset, grouping) for each in branch.queries]
    if request.function_score.functions:
        fusion = _Fusion(read, [branch.metric], branch.limit)
        results = [fusion.fuse([hits]) for hits in results]
    elif grouping:
        results = [_by_group(snapshot, hits, grouping, offset) for hits in results]
    else:
        results = [hits.take(slice(offset, None)) for hits in results]
    reply = _reply(read, results)
    if read.is_paged:
        reply.session_ts = read.version or found.scans.begin(snapshot)
    if branch.is_paged:
        page, cursor = results[0].scores, reply.results.search_iterator_v2_results
        last = page[-1] if len(page) else options.get("search_iter_last_bound", 0)
        cursor.token, cursor.last_bound = str(reply.session_ts), float(last)
    return reply


def _by_group(snapshot: Snapshot, hits: Hits, grouping: _Grouping, offset: int) -> Hits:
    """The rows of a group together, without the first groups."""
    groups: dict[Any, list[int]] = {}
    for place, label in enumerate(grouping.labels(snapshot, hits.addresses)):
        groups.setdefault(label, []).append(place)
    return hits.take(np.array([n for each in [*groups.values()][offset:] for n in each], np.int64))


def hybrid_search(found: Collection, request: Message) -> Message:
    if request.function_chains or any(each.function_score.functions for each in request.requests):
        raise unsupported("function chains, or a reranker in a branch")
    read = Read(found, request, options := options_of(request.rank_params))
    grouping = _Grouping.of(read.snapshot.schema, options)
    branches = [_Branch(read, each, options_of(each.search_params)) for each in request.requests]
    if len({len(each.queries) for each in branches}) != 1:
        raise Refusal("a hybrid search needs branches, with the same number of queries in each")
    metrics, limit = [each.metric for each in branches], whole_number(options, "limit", 0, 1)
    fusion = _Fusion(read, metrics, limit)
    results = [
        fusion.fuse([each.best(each.queries[number], each.limit, grouping) for each in branches])
        for number in range(len(branches[0].queries))
    ]
    return _reply(read, results)


def _reply(read: Read, results: list[Hits]) -> Message:
    snapshot, options = read.snapshot, read.options
    schema, decimals = snapshot.schema, whole_number(options, "round_decimal", -1, -1)
    if decimals > 6:
        raise Refusal("round_decimal should be -1, or from 0 to 6")
    outputs, sizes = Outputs(schema, read.request.output_fields), [len(e.scores) for e in results]
    addresses, values = map(np.concatenate, zip(*results, strict=True))
    reply = milvus_pb2.SearchResults(collection_name=read.collection.name)
    data = reply.results
    data.num_queries, data.top_k, data.primary_field_name = len(sizes), max(sizes), schema.key.name
    data.topks.extend(sizes)
    data.all_search_count = snapshot.size
    data.scores.extend((values if decimals < 0 else values.astype(float).round(decimals)).tolist())
    data.output_fields.extend(outputs.names)
    fill_keys(data.ids, schema.key, snapshot.keys_at(addresses).tolist())
    outputs.fill(data.fields_data, snapshot, addresses)
    if grouped := schema.fields.get(options.get("group_by_field", "")):
        column = snapshot.take(addresses, [grouped.name])[0]
        encode(data.group_by_field_value, grouped, column)
    return reply
