"""Faults in Insert, Upsert, Delete and Flush."""

import math
import time

from pymilvus.grpc_gen import common_pb2
from pymilvus.grpc_gen import schema_pb2 as types

from tests.support.releases.calls import UNEXPECTED, Refusal, fault, invalid, tripwire, values_of
from tests.support.releases.filters import filters_of
from tests.support.releases.syntax import Test, literal


def _key_column(call):
    return next((e for e in call.request.fields_data if e.field_name == call.key.name), None)


def _keys(call):
    return values_of(column) if (column := _key_column(call)) else []


@fault("Insert Upsert", "proxy/util.go, fillFieldPropertiesBySchema", before="2.6")
def unknown_field_has_no_code(call):
    for each in call.request.fields_data:
        if call.fields and not each.is_dynamic and each.field_name not in call.fields:
            raise Refusal(UNEXPECTED, f"fieldName {each.field_name} not exist in collection schema")


@fault("Insert Upsert", "pkg/util/typeutil/float_util.go, VerifyFloat; not on 2.3.5", since="2.4")
def no_nan_or_infinity(call):
    for each in call.request.fields_data:
        for value in values_of(each) if each.type in (types.Float, types.Double) else ():
            if not math.isfinite(value):
                name = "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
                raise Refusal(UNEXPECTED, f"value '{name}' is not a number or infinity")


@fault("Insert", "proxy/util.go, checkFieldsDataBySchema")
def auto_id_takes_no_keys(call):
    if call.key.autoID and _key_column(call):
        raise invalid("more fieldData has pass in")


@fault("Insert", "Milvus's documentation of the primary field")
def insert_keeps_both_rows(call):
    if keys := _keys(call):
        name = call.key.name
        if len(set(keys)) < len(keys) or any(call.rows(f"{name} in {literal(keys)}", name)):
            raise tripwire("an insert of a key that exists, as it keeps both rows")


@fault("Upsert", "proxy/task_upsert.go")
def upsert_takes_a_key_once(call):
    if len(set(keys := _keys(call))) < len(keys):
        raise invalid("duplicate primary keys are not allowed in the same batch")


@fault("Upsert", "release notes of 2.6.2", before="2.6.2")
def partial_update_is_ignored(call):
    call.request.partial_update = False


@fault("Upsert", "proxy/util.go, checkUpsertPrimaryFieldData")
def upsert_renews_an_auto_id(call):
    if not (call.key.autoID and (old := _keys(call))):
        return
    first = time.time_ns()  # above the keys of the engine, whose clock counts slower
    scalars = _key_column(call).scalars
    new = range(first, first + len(old))
    getattr(scalars, scalars.WhichOneof("data")).data[:] = map(type(old[0]), new)
    yield
    if not call.reply.status.code:
        call.ask("Delete", expr=f"{call.key.name} in {literal(old)}")


@fault("Delete", "proxy/task_delete.go queries first, unless it is given keys")
def delete_by_filter_needs_a_load(call):
    test = filters_of(call)[0].tree
    if isinstance(test, Test) and test.operator in ("==", "in") and test.name == call.key.name:
        return
    if call.ask("GetLoadState").state == common_pb2.LoadStateNotLoad:
        raise Refusal(101, f"collection not loaded[collection={call.request.collection_name}]")


@fault("Flush", "quotaAndLimits.flushRate.collection.max", since="2.4")
def flush_is_rate_limited(call):
    relay, now = call.relay, time.monotonic()
    for name in call.request.collection_names:
        if now < relay.next_flush.get((call.request.db_name, name), now):
            raise Refusal(
                8,
                "request is rejected by grpc RateLimiter middleware, please retry later: "
                f"rate limit exceeded[rate={1 / relay.flush_seconds}]",
            )
        relay.next_flush[call.request.db_name, name] = now + relay.flush_seconds
