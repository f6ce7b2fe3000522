"""The gRPC server: it finds a call's handler and database, and words its outcome as Milvus does."""

import inspect
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from pymilvus.grpc_gen import common_pb2, milvus_pb2

from proxy.engine import definitions, lite, rows, search
from proxy.engine.calls import Cancelled, Code, Message, Refusal, working
from proxy.engine.catalog import Catalog
from proxy.engine.collection import Collection
from proxy.engine.fences import SYSTEM, Fences

_SERVICE = milvus_pb2.DESCRIPTOR.services_by_name["MilvusService"]
# A function is the handler of the call that it is named after: `create_index` answers CreateIndex.
# Its first parameter says whether it gets the request's Database, or its Collection.
HANDLERS: dict[str, Callable[[Any, Message], Any]] = {
    call: function
    for module in (definitions, rows, search)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if name[0] != "_" and (call := name.title().replace("_", "")) in _SERVICE.methods_by_name
}
_THREADS = 16
_LATER = ("pgmilvus-sync", "later")
_MAX_MESSAGE_BYTES = 256 << 20
_IN_NO_DATABASE = ("CreateDatabase", "DropDatabase", "ListDatabases", "GetVersion", "CheckHealth")
# What clients older than Milvus 2.3.2 look at. pymilvus still does for a schema mismatch.
_LEGACY_CODES = {
    Code.COLLECTION_NOT_FOUND: common_pb2.CollectionNotExists,
    Code.PARAMETER_INVALID: common_pb2.IllegalArgument,
    Code.INDEX_NOT_FOUND: common_pb2.IndexNotExist,
    Code.SCHEMA_MISMATCH: common_pb2.SchemaMismatch,
}

_log = logging.getLogger(__name__)


def listen(catalog: Catalog, address: str) -> tuple[grpc.Server, int]:
    """A running server, and its port."""
    options = [
        (f"grpc.max_{way}_message_length", _MAX_MESSAGE_BYTES) for way in ("send", "receive")
    ]
    # The SDK pings while it is idle. By default gRPC would hang up on it, and fail its next call.
    options += [("grpc.http2.max_ping_strikes", 0), ("grpc.so_reuseport", 0)]
    server = grpc.server(ThreadPoolExecutor(_THREADS), options=options)
    fences = Fences()
    handlers = {name: _method(catalog, fences, name) for name in HANDLERS}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)]
    )
    port = server.add_insecure_port(address)
    server.start()
    return server, port


def _method(catalog: Catalog, fences: Fences, name: str) -> Any:
    method, handle = _SERVICE.methods_by_name[name], HANDLERS[name]
    reply_type = getattr(milvus_pb2, method.output_type.name, None)  # or it is a bare Status
    takes_collection = Collection in inspect.get_annotations(handle).values()

    def answer(request: Message, context: grpc.ServicerContext) -> Message:
        try:
            with working(context.is_active):
                named = "" if name in _IN_NO_DATABASE else _database_name(request, context)
                database = catalog.database(named)
                with fences.around(database, request):
                    found = takes_collection and database.collection(request.collection_name)
                    reply = handle(found or database, request)
                if found and not _syncs_later(found, context):
                    found.sync()
        except Exception as error:
            status = _status(name, error)
            return reply_type(status=status) if reply_type else status
        if reply_type is None:
            return common_pb2.Status()
        reply = reply if isinstance(reply, reply_type) else reply_type(**(reply or {}))
        reply.status.SetInParent()
        return reply

    if name == "CheckHealth":  # a busy engine must not be taken for one that hangs
        answer.experimental_thread_pool = ThreadPoolExecutor(1)  # type: ignore[attr-defined]
    parse: Callable[[bytes], Message] = getattr(milvus_pb2, method.input_type.name).FromString
    return grpc.unary_unary_rpc_method_handler(answer, parse, lambda each: each.SerializeToString())


def _database_name(request: Message, context: grpc.ServicerContext) -> str:
    own: str = getattr(request, "db_name", "")
    return own or str(dict(context.invocation_metadata()).get("dbname", ""))


def _syncs_later(found: Collection, context: grpc.ServicerContext) -> bool:
    """Whether the client does without a sync for now. It will ask for one with GetFlushState."""
    return found.name != SYSTEM and _LATER in context.invocation_metadata()


def _status(method: str, error: Exception) -> Message:
    if isinstance(error, Refusal):
        code = error.code
    elif isinstance(error, lite.MilvusLiteError | ValueError | DecodeError | RecursionError):
        code = Code.PARAMETER_INVALID
    else:
        code = Code.UNEXPECTED
        if not isinstance(error, Cancelled):
            _log.error("%s failed", method, exc_info=error)
    legacy = _LEGACY_CODES.get(code, common_pb2.UnexpectedError)
    return common_pb2.Status(code=code, error_code=legacy, reason=str(error)[:2000] or repr(error))
