"""A gRPC server in front of the Milvus under test, which records calls and plays faults.

It poses as a release of its own, and keeps to a server's window. It shares no code with the proxy.
"""

import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import pytest
from pymilvus.grpc_gen import common_pb2, milvus_pb2, milvus_pb2_grpc

from tests.support.engine import TOKEN

VERSION = "v2.6.0"
_SERVICE = milvus_pb2.DESCRIPTOR.services_by_name["MilvusService"]
_UNLIMITED = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]


class Refusal(Exception):
    """Raised with a Milvus error code and a reason."""


def template_values(request):
    """A request's template values, as Python's."""

    def plain(template):
        slot = template.WhichOneof("val")
        value = getattr(template, slot)
        return list(getattr(value, value.WhichOneof("data")).data) if slot == "array_val" else value

    return {name: plain(template) for name, template in request.expr_template_values.items()}


def pairs(entries):
    return {entry.key: entry.value for entry in entries}


class Relay:
    """`requests` holds (method, message) pairs. `clear()` empties it and removes the hooks."""

    def __init__(self, upstream, credentials=None):
        address = urlsplit(upstream)
        if address.scheme == "https":
            tls = grpc.ssl_channel_credentials()
            self._channel = grpc.secure_channel(address.netloc, tls, _UNLIMITED)
        else:
            self._channel = grpc.insecure_channel(address.netloc or upstream, _UNLIMITED)
        self._stub = milvus_pb2_grpc.MilvusServiceStub(self._channel)
        self.requests = []
        self.clear()
        self._server = grpc.server(ThreadPoolExecutor(32), options=_UNLIMITED)
        handlers = {method.name: self._handler(method) for method in _SERVICE.methods}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)]
        )
        if credentials:
            self.uri = (
                f"https://127.0.0.1:{self._server.add_secure_port('127.0.0.1:0', credentials)}"
            )
        else:
            self.uri = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def clear(self):
        self.requests.clear()
        self.metadata = {}  # of the latest call
        self.window = 16384
        self.reach = None  # the most rows that a Search finds, as with a graph that falls short
        self.held = threading.Event()  # a delayed call has arrived
        self.cancelled = threading.Event()  # the client gave up on a delayed call
        self._delays, self._failures, self._lost = {}, {}, set()

    def sent(self, method):
        return [message for name, message in self.requests if name == method]

    def delay(self, method, seconds):
        self._delays[method] = seconds

    def fail(self, method, code, reason="injected", times=1_000_000, after=0):
        """Let `after` calls pass, then answer with a Milvus error code or a grpc.StatusCode."""
        self._failures[method] = (code, reason, iter(range(-after, times)))

    def lose_reply(self, method):
        """Carry such calls out, but break the connection before the answer."""
        self._lost.add(method)

    def close(self):
        self._server.stop(0).wait()
        self._channel.close()

    def _handler(self, method):
        reply_type = getattr(milvus_pb2, method.output_type.name, common_pb2.Status)

        def handle(raw, context):
            parse = getattr(milvus_pb2, method.input_type.name).FromString
            self.requests.append((method.name, parse(raw)))
            self.metadata = dict(context.invocation_metadata())
            try:
                self._run_hooks(method.name, context)
                reply = self._answer(method.name, parse(raw), context)
                if method.name in self._lost:
                    context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")
                return reply
            except Refusal as refusal:
                code, reason = refusal.args
                status = common_pb2.Status(error_code=1, code=code, reason=reason)
                return status if reply_type is common_pb2.Status else reply_type(status=status)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.unary_unary_rpc_method_handler(
            handle, response_serializer=lambda reply: reply.SerializeToString()
        )

    def _run_hooks(self, method, context):
        if seconds := self._delays.get(method):
            ended, cancelled = threading.Event(), self.cancelled
            context.add_callback(ended.set)
            self.held.set()
            if ended.wait(seconds):
                cancelled.set()
                raise Refusal(10000, "context canceled")
        code, reason, turns = self._failures.get(method, (None, None, iter(())))
        if next(turns, -1) >= 0:
            if isinstance(code, grpc.StatusCode):
                context.abort(code, reason)
            raise Refusal(code, reason)

    def _answer(self, method, request, context):
        if method == "GetVersion":
            return milvus_pb2.GetVersionResponse(status=common_pb2.Status(), version=VERSION)
        for options in _options_of(request):
            rows = int(options.get("topk") or options.get("limit", 0))
            if rows + int(options.get("offset", 0)) > self.window:
                raise Refusal(1100, f"(offset+limit) should be in range [1, {self.window}]")
        if method == "Search" and self.reach:
            next(e for e in request.search_params if e.key == "topk").value = str(self.reach)
        metadata = [pair for pair in context.invocation_metadata() if pair[0] == "dbname"]
        if TOKEN:
            metadata.append(("authorization", b64encode(TOKEN.encode()).decode()))
        return getattr(self._stub, method)(request, metadata=metadata)


def _options_of(request):
    for each in request, *getattr(request, "requests", ()):
        for name in "search_params", "rank_params", "query_params":
            yield pairs(getattr(each, name, ()))


@pytest.fixture(scope="session")
def relay(milvus_uri):
    server = Relay(milvus_uri)
    yield server
    server.close()
