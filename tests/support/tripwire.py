"""A gRPC relay that follows many commits at once, and stops each at a call of its own.

So one kill of a process interrupts hundreds of commits, each at another point. A call belongs to
the commit whose tables it names, or whose random names, which are learnt as they first appear.
"""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
from pymilvus.grpc_gen import milvus_pb2, milvus_pb2_grpc

_SERVICE = milvus_pb2.DESCRIPTOR.services_by_name["MilvusService"]
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]
_MARKS = re.compile(rb"c\d{5}_|[0-9a-f]{16}")
_READS = ("Describe", "Get", "Has", "List", "Show", "Select", "Query", "Search", "HybridSearch")
_NUMBERS = count()


def is_read(method):
    return method.startswith(_READS)


def _request_type(method):
    return getattr(milvus_pb2, _SERVICE.methods_by_name[method].input_type.name)


class Point(NamedTuple):
    method: str
    number: int  # among the calls of that method, from 1
    is_after: bool  # Milvus has carried the call out, but its reply is held

    def __str__(self):
        return f"{'after' if self.is_after else 'before'} {self.method} {self.number}"


def points_of(calls):
    """Every distinct point. After a read, all is as it was before it."""
    return [
        Point(method, calls[: place + 1].count(method), is_after)
        for place, method in enumerate(calls)
        for is_after in ([False] if is_read(method) else [False, True])
    ]


class Trail:
    """The calls of one commit. The names of its tables begin with `prefix`."""

    def __init__(self):
        self.prefix = f"c{next(_NUMBERS):05}_"
        self.writes = []  # the methods and requests that have reached Milvus
        self.stop_at(None)

    def stop_at(self, point, *, refuses=False):
        """Count afresh. The call at that point is held, or refused however often it comes."""
        self.calls, self.point, self.refuses, self.refused = [], point, refuses, None
        self.is_stopped = False

    @property
    def is_missed(self):
        """Whether it has passed its point by. A cache may spare a read."""
        return self.point and not (self.is_stopped or is_read(self.point.method))


class Tripwire:
    def __init__(self, upstream):
        self.current = None  # the trail of calls that name no commit yet
        self.is_down = False
        self._trails = {}  # by mark
        self._released = threading.Event()
        self._channel = grpc.insecure_channel(urlsplit(upstream).netloc, _OPTIONS)
        self._stub = milvus_pb2_grpc.MilvusServiceStub(self._channel)
        self._server = grpc.server(ThreadPoolExecutor(1000), [self], options=_OPTIONS)
        self.uri = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def follow(self, trail):
        self.current = self._trails[trail.prefix.encode()] = trail

    def replay(self, model, trail, database):
        """Repeat what one trail has written, for the tables of another. It is quicker than SQL."""
        for method, data in model.writes:
            if b"_pgmilvus_system" not in data:
                data = data.replace(model.prefix.encode(), trail.prefix.encode())
                request = _request_type(method).FromString(data)
                request.ClearField("base")  # it names a lease
                self._send(method, request, database)

    def ask(self, method, database="default", **fields):
        """A call of the test's own, which no trail sees."""
        return self._send(method, _request_type(method)(**fields), database)

    def release(self):
        """The calls that are held end as if their connection had broken."""
        released, self._released = self._released, threading.Event()
        released.set()

    def close(self):
        self.release()
        self._server.stop(0).wait()
        self._channel.close()

    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(
            lambda request, context: self._relay(details.method, request, context)
        )

    def _send(self, method, request, database):
        return getattr(self._stub, method)(request, 60, [("dbname", database)], wait_for_ready=True)

    def _relay(self, path, request, context):
        if self.is_down:
            context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")
        method = path.rpartition("/")[2]
        if (trail := self._trail_of(method, request)) is None:
            return self._forward(path, request, context)
        trail.calls.append(method)
        number = trail.calls.count(method)
        self._stop_if_due(trail, Point(method, number, False), request, context)
        reply = self._forward(path, request, context)
        if not is_read(method):
            trail.writes.append((method, request))
        self._stop_if_due(trail, Point(method, number, True), request, context)
        return reply

    def _forward(self, path, request, context):
        metadata = [each for each in context.invocation_metadata() if each.key == "dbname"]
        try:
            return self._channel.unary_unary(path)(request, 60, metadata, wait_for_ready=True)
        except grpc.RpcError as error:
            return context.abort(error.code(), error.details())

    def _stop_if_due(self, trail, point, request, context):
        released = self._released
        if point == trail.point:
            trail.is_stopped = True
            if not trail.refuses:
                released.wait()
                context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")
            trail.refused = point.method, request
        if trail.refused == (point.method, request):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "quota exceeded")

    def _trail_of(self, method, request):
        """None for the calls that keep leases, which go on by themselves."""
        marks = _MARKS.findall(request)
        if method == "AllocTimestamp":
            return None
        if b"_pgmilvus_system" in request and not re.search(b'"commits"|sequence ', request):
            if method != "Delete":
                return None
            owners = (self._trails.get(each) for each in marks if not each.endswith(b"_"))
            return next(filter(None, owners), None)
        trail = next(filter(None, map(self._trails.get, marks)), self.current)
        if trail:
            self._trails |= {each: trail for each in marks if not each.endswith(b"_")}
        return trail
