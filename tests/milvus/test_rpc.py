"""Our gRPC client: against gRPC's own server, and against a script for what that never does."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import grpc
import hpack
import pytest

from proxy.milvus.rpc import channel, connection
from proxy.milvus.rpc import frames as h2
from proxy.milvus.rpc.channel import Channel, Endpoint
from proxy.milvus.rpc.frames import Code, RpcError, frame

CAP = 32 << 20
OK = [(":status", "200"), ("content-type", "application/grpc")]


class Echo:
    """gRPC's C core, taking three calls at a time."""

    def __init__(self, address):
        self.peers, self.given_up = set(), threading.Event()
        options = [("grpc.max_concurrent_streams", 3), ("grpc.max_receive_message_length", -1)]
        options += [
            ("grpc.absolute_max_metadata_size", 1 << 17),
            ("grpc.max_metadata_size", 1 << 16),
        ]
        options += [("grpc.http.overload_protection", 0)]  # or it refuses calls within its limit
        methods = {
            name: grpc.unary_unary_rpc_method_handler(getattr(self, name))
            for name in ("echo", "fail", "hang")
        }
        self.server = grpc.server(ThreadPoolExecutor(8), options=options)
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", methods)])
        port = self.server.add_insecure_port(address)
        self.uri = address if address.startswith("unix:") else f"http://127.0.0.1:{port}"
        self.server.start()

    def echo(self, request, context):
        self.peers.add(context.peer())
        return request + dict(context.invocation_metadata()).get("extra", "").encode()

    def fail(self, request, context):
        context.abort(grpc.StatusCode.PERMISSION_DENIED, request.decode())

    def hang(self, request, context):
        context.add_callback(self.given_up.set)
        self.given_up.wait(10)
        return b""


@pytest.fixture
def echo(run):
    server = Echo("127.0.0.1:0")
    server.channel = Channel(Endpoint(server.uri), CAP)
    yield server
    run(server.channel.close())
    server.server.stop(0).wait()


async def failure(call):
    with pytest.raises(RpcError) as caught:
        await call
    return caught.value.code, str(caught.value)


async def echo_all(client, requests):
    replies = await asyncio.gather(*(client.call("/t/echo", each) for each in requests))
    assert list(map(bytes, replies)) == requests


def test_many_calls_of_any_size_share_one_connection(run, echo, monkeypatch):
    monkeypatch.setattr(connection, "_REFILL_BYTES", 1 << 16)
    sizes = [0, 1, 16_379, 16_380, 65_535, 9 << 20, *range(0, 200_000, 5000)]
    run(echo_all(echo.channel, [random.Random(size).randbytes(size) for size in sizes]))
    assert len(echo.peers) == 1


def test_headers_longer_than_a_frame(run, echo):
    assert run(echo.channel.call("/t/echo", b"", (("extra", "x" * 40_000),))) == b"x" * 40_000


def test_a_failure_has_its_code_and_words(run, echo):
    assert run(failure(echo.channel.call("/t/fail", "100% naïve".encode()))) == (7, "100% naïve")
    assert run(failure(echo.channel.call("/t/other", bytes(9 << 20))))[0] == Code.UNIMPLEMENTED
    assert run(failure(echo.channel.call("/t/echo", bytes(CAP))))[0] == Code.RESOURCE_EXHAUSTED
    run(echo_all(echo.channel, [b"still there"]))


def test_a_deadline_ends_the_call_on_both_sides(run, echo):
    run(echo_all(echo.channel, [b""]))
    code, _ = run(failure(echo.channel.call("/t/hang", b"", timeout=0.2)))
    assert code in (Code.DEADLINE_EXCEEDED, Code.CANCELLED)  # the server may notice first
    assert echo.given_up.wait(5)


def test_cancelled_calls_give_up_their_places(run, echo):
    async def cancel_many():
        calls = [asyncio.create_task(echo.channel.call("/t/hang", b"")) for _ in range(9)]
        last = asyncio.create_task(echo_all(echo.channel, [b"last"]))
        await asyncio.sleep(0.1)
        for call in calls:
            call.cancel()
            await asyncio.sleep(0)
        await last

    run(cancel_many())


def test_a_new_connection_follows_when_stream_numbers_run_out(run, echo, monkeypatch):
    monkeypatch.setattr(connection, "_LAST_STREAM", 9)
    run(echo_all(echo.channel, [bytes([each]) for each in range(20)]))
    assert len(echo.peers) == 4


def test_a_server_that_comes_back_is_reached_at_once(run, tmp_path):
    address = f"unix:{tmp_path}/s"
    client = Channel(Endpoint(address), CAP)
    for _ in range(2):
        assert run(failure(client.call("/t/echo", b"")))[0] == Code.UNAVAILABLE
        server = Echo(address)
        run(echo_all(client, [b"hello"]))
        server.server.stop(0).wait()
    run(client.close())


class Peer:
    """The server's end of one connection, frame by frame."""

    def __init__(self, reader, writer):
        self.reader, self.writer, self.encoder = reader, writer, hpack.Encoder()

    async def expect(self, wanted):
        while True:
            head, flags, stream = h2.HEAD.unpack(await self.reader.readexactly(h2.HEAD.size))
            payload = await self.reader.readexactly(head >> 8)
            if head & 0xFF == wanted:
                return flags, stream, payload

    def send(self, *parts):
        self.writer.write(frame(*parts))

    def headers(self, stream, headers, flags=0):
        self.send(h2.HEADERS, h2.END_HEADERS | flags, stream, self.encoder.encode(headers))

    def answer(self, stream, message, status="0"):
        self.headers(stream, OK)
        self.send(h2.DATA, 0, stream, len(message).to_bytes(5) + message)
        self.headers(stream, [("grpc-status", status)], h2.END_STREAM)


@asynccontextmanager
async def scripted(greeting=frame(h2.SETTINGS, 0, 0)):  # noqa: B008
    """Gives a function that starts a call, and one that waits for the next connection."""
    peers, writers = asyncio.Queue(), []

    async def accept(reader, writer):
        writers.append(writer)
        writer.write(greeting)
        await reader.readexactly(len(h2.PREFACE))
        peers.put_nowait(Peer(reader, writer))

    server = await asyncio.start_server(accept, "127.0.0.1", 0)
    client = Channel(Endpoint(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"), CAP)
    async with asyncio.timeout(10):
        yield lambda request=b"": asyncio.create_task(client.call("/t/m", request)), peers.get
    await client.close()
    for each in server, *writers:
        each.close()


@pytest.fixture
def script(run):
    async def play(scene):
        async with scripted() as (call, accept):
            first, peer = call(), await accept()
            await peer.expect(h2.DATA)
            await scene(first, peer, call, accept)

    return lambda scene: run(play(scene))


def test_padded_and_continued_frames_that_come_byte_by_byte(script):
    @script
    async def _(first, peer, call, accept):
        block = peer.encoder.encode(OK)
        parts = [
            frame(h2.HEADERS, h2.PADDED | h2.PRIORITY, 1, b"\2" + bytes(5) + block[:3] + b"\0\0"),
            frame(h2.CONTINUATION, h2.END_HEADERS, 1, block[3:]),
            frame(0x42, 0, 1, b"an extension"),
            frame(h2.DATA, h2.PADDED, 1, b"\1\0\0\0\0\2h\0"),
            frame(h2.DATA, 0, 1, b"i"),
            frame(h2.HEADERS, h2.END_STREAM, 1),
            frame(h2.CONTINUATION, h2.END_HEADERS, 1, peer.encoder.encode({"grpc-status": "0"})),
        ]
        for byte in b"".join(parts):
            peer.writer.write(bytes([byte]))
            await asyncio.sleep(0.001)
        assert await first == b"hi"


def test_the_same_header_bytes_mean_another_thing_once_the_table_has_moved(script):
    @script
    async def _(first, peer, call, accept):
        first.cancel()
        assert await peer.expect(h2.RST_STREAM) == (0, 1, h2.CANCEL)
        peer.answer(1, b"too late", "5")
        for status in "557757":
            reply = call()
            peer.answer((await peer.expect(h2.DATA))[1], b"", status)
            assert (await failure(reply))[0] == int(status)


def test_sending_keeps_within_windows_that_change(script):
    @script
    async def _(first, peer, call, accept):
        peer.send(h2.SETTINGS, 0, 0, h2.SETTING.pack(h2.INITIAL_WINDOW_SIZE, 10))
        peer.send(h2.PING, 0, 0, b"12345678")
        assert await peer.expect(h2.PING) == (h2.ACK, 0, b"12345678")
        second = call(bytes(95))
        assert len((await peer.expect(h2.DATA))[2]) == 10
        peer.send(h2.SETTINGS, 0, 0, h2.SETTING.pack(h2.INITIAL_WINDOW_SIZE, 4))
        peer.send(h2.WINDOW_UPDATE, 0, 3, h2.NUMBER.pack(26))
        assert len((await peer.expect(h2.DATA))[2]) == 20
        peer.send(h2.SETTINGS, 0, 0, h2.SETTING.pack(h2.INITIAL_WINDOW_SIZE, 1000))
        assert await peer.expect(h2.DATA) == (h2.END_STREAM, 3, bytes(70))
        peer.answer(1, b"one")
        peer.answer(3, b"two")
        assert await asyncio.gather(first, second) == [b"one", b"two"]


def test_goaway_lets_accepted_calls_finish_and_repeats_none(script):
    @script
    async def _(first, peer, call, accept):
        refused = call(b"a write")
        await peer.expect(h2.DATA)
        peer.send(h2.GOAWAY, 0, 0, h2.NUMBER.pack(1) + h2.NUMBER.pack(11) + b"too_many_pings")
        with pytest.raises(RpcError, match=r"going away \(code 11, too_many_pings\)") as caught:
            await refused
        assert (caught.value.code, caught.value.unprocessed) == (Code.UNAVAILABLE, True)
        later, successor = call(b"later"), await accept()
        assert (await successor.expect(h2.DATA))[2].endswith(b"later")
        successor.answer(1, b"new")
        peer.answer(1, b"old")
        assert await asyncio.gather(first, later) == [b"old", b"new"]
        assert await peer.reader.read() == b""


def test_only_a_request_that_never_arrived_whole_is_unprocessed(script):
    @script
    async def _(first, peer, call, accept):
        refused = call()
        peer.send(h2.RST_STREAM, 0, (await peer.expect(h2.DATA))[1], h2.NUMBER.pack(7))
        cut_short = call(bytes(2 * h2.FIRST_WINDOW))
        await peer.expect(h2.DATA)
        peer.writer.close()
        errors = await asyncio.gather(first, refused, cut_short, return_exceptions=True)
        assert [each.unprocessed for each in errors] == [False, True, True]


ENDINGS = {
    "refused": (lambda peer: peer.send(h2.RST_STREAM, 0, 1, h2.NUMBER.pack(7)), 14),
    "bad gateway": (lambda peer: peer.headers(1, {":status": "502"}, h2.END_STREAM), 14),
    "login page": (
        lambda peer: (peer.headers(1, {":status": "401"}), peer.send(h2.DATA, 1, 1, b"<html>")),
        16,
    ),
    "no message": (lambda peer: peer.headers(1, [*OK, ("grpc-status", "0")], h2.END_STREAM), 13),
    "no trailers": (lambda peer: (peer.headers(1, OK), peer.send(h2.DATA, 1, 1, bytes(5))), 2),
    "hang-up": (lambda peer: peer.writer.close(), 14),
    "short frame": (lambda peer: peer.send(h2.WINDOW_UPDATE, 0, 0, b"\1"), 14),
    "bad headers": (lambda peer: peer.send(h2.HEADERS, h2.END_HEADERS, 1, b"\xff\x7f"), 14),
    "bad padding": (lambda peer: peer.send(h2.DATA, h2.PADDED, 1, b"\7"), 14),
}


@pytest.mark.parametrize(("end", "code"), ENDINGS.values(), ids=ENDINGS)
def test_other_ways_for_a_call_to_end(script, end, code):
    @script
    async def _(first, peer, call, accept):
        end(peer)
        assert (await failure(first))[0] == code


def test_pings_go_on_through_a_long_call_without_offence(run, echo, monkeypatch):
    async def wait():
        call = asyncio.create_task(echo.channel.call("/t/hang", b""))
        while len(pings) < 8 and not call.done():
            await asyncio.wait([call], timeout=0.05)
        echo.given_up.set()
        await call

    def counting(self, kind, *rest):
        pings.extend([kind] * (kind == h2.PING and not rest[0]))
        write(self, kind, *rest)

    pings, write = [], connection.Connection._write
    monkeypatch.setattr(connection, "QUIET_SECONDS", 0.15)
    monkeypatch.setattr(connection.Connection, "_write", counting)
    run(wait())
    assert len(pings) >= 8


def test_a_slow_server_is_waited_for_and_a_dead_one_is_not(script, monkeypatch):
    monkeypatch.setattr(connection, "QUIET_SECONDS", 0.1)

    @script
    async def _(first, peer, call, accept):
        peer.send(h2.PING, h2.ACK, 0, (await peer.expect(h2.PING))[2])
        await peer.expect(h2.PING)
        assert not first.done()
        assert await failure(first) == (14, "the server has stopped responding")


def test_a_dead_connection_is_replaced_though_no_call_waits_for_long(script, monkeypatch):
    monkeypatch.setattr(connection, "QUIET_SECONDS", 0.1)

    @script
    async def _(first, peer, call, accept):
        first.cancel()
        await peer.expect(h2.PING)
        assert await peer.reader.read() == b""
        later, successor = call(), await accept()
        successor.answer((await successor.expect(h2.DATA))[1], b"back")
        assert await later == b"back"


@pytest.mark.parametrize(
    ("greeting", "words"), [(b"HTTP/1.1 400 Bad Request\r\n\r\n", "HTTP/2"), (b"", "no answer")]
)
def test_a_server_of_another_kind(run, monkeypatch, greeting, words):
    monkeypatch.setattr(channel, "CONNECT_SECONDS", 0.3)

    async def attempt():
        async with scripted(greeting) as (call, _):
            return await failure(call())

    code, message = run(attempt())
    assert code == Code.UNAVAILABLE
    assert words in message
