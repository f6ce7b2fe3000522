"""Health, metrics, logs and stopping."""

import json
import logging
import socket

import grpc
import pytest

from proxy.config import LogConfig
from proxy.server.monitoring import configure_logs, without_values
from tests.support.operator import Ops, eventually
from tests.support.proxy import refused, start_proxy
from tests.support.raw import FLUSH, SYNC, RawClient, bind, execute, parse, query


@pytest.fixture(scope="module")
def watched(relay, tmp_path_factory):
    """A proxy that started while Milvus was down."""
    log = tmp_path_factory.mktemp("log") / "log"
    relay.fail("ListDatabases", grpc.StatusCode.UNAVAILABLE)
    settings = {"log_format": "json", "log_slow_seconds": 0.2, "limits_drain_seconds": 2}
    with start_proxy(relay.uri, log=log, ops_port=0, **settings) as proxy:
        relay.clear()
        proxy.ops, proxy.log = Ops(proxy), log
        yield proxy


def test_without_milvus_it_is_live_but_not_ready_and_then_recovers(watched, relay):
    relay.fail("ListDatabases", grpc.StatusCode.UNAVAILABLE)
    with RawClient(watched.port, log_in=False) as client:
        assert watched.ops.get("/live")[0] == 200
        assert watched.ops.get("/ready")[0] == 503
        assert watched.ops.metric("milvus_up") == 0
        assert client.log_in().error["C"] == "58000"
    relay.clear()
    eventually(lambda: watched.ops.get("/ready")[0] == 200)
    watched.connect().close()
    assert watched.ops.metric("logins_refused_total", cause="milvus") == 1


def test_metrics_count_statements_rows_and_errors(watched, papers):
    def counts():
        metric = watched.ops.metric
        errors = metric("errors_total", **{"class": "22"})
        return metric("statement_seconds_count"), metric("rows_total"), errors

    before = counts()
    with watched.connect() as db:
        db.execute("SELECT id FROM papers LIMIT 7")
        db.execute("SELECT id FROM papers LIMIT %s", [3])
        with refused("22012"):
            db.execute("SELECT 1 / %s", [0])
        assert watched.ops.metric("connections") == 1
    assert [new - old for new, old in zip(counts(), before, strict=True)] == [3, 10, 1]


@pytest.mark.parametrize("request_", [b"\r\n\r\n", b"GET /" + b"x" * 20_000, b"\xff \xff \r\n\r\n"])
def test_the_ops_port_outlives_nonsense(watched, request_):
    with socket.create_connection(("127.0.0.1", watched.ops.port)) as client:
        client.sendall(request_)
    assert watched.ops.get("/nothing")[0] == 404
    assert "traceback" not in watched.log.read_text()


def test_the_slow_log_holds_no_values(watched, relay, papers):
    relay.delay("Search", 0.25)
    with watched.connect() as db:
        sql = "SELECT id FROM papers WHERE kind <> 'private' ORDER BY dense <=> [1,2,3,4] LIMIT %s"
        db.execute(sql, [2])
    relay.clear()
    entry = json.loads(watched.log.read_text().splitlines()[-1])
    assert (
        entry["statement"] == "SELECT id FROM papers WHERE kind <> ? ORDER BY dense <=> ? LIMIT $1"
    )
    assert (entry["user"], entry["rows"]) == ("tester", 2)
    assert entry["seconds"] >= 0.25


@pytest.mark.parametrize(
    ("sql", "shown"),
    [
        ("SELECT E'a\\'b', $x$c$x$ /* d /* e */ f */ -- g", "SELECT ?, ?"),
        ('SELECT "a b" IN (1, 2.5, 3e4, true)', 'SELECT "a b" IN (?, ...)'),
        ("SELECT ARRAY[1, 2] <-> {1: 0.5}", "SELECT ARRAY? <-> ?"),
        ("SELECT 1, '" + "secret " * 5000 + "'", "SELECT ?, ..."),
        ("SELECT v <-> [" + "0.5," * 5000 + "1]", "SELECT v <-> ..."),
    ],
    ids=range(5),
)
def test_values_are_left_out_of_a_statement(sql, shown):
    assert without_values(sql) == shown


def test_a_log_line_is_one_line_and_a_traceback_quotes_nothing(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    configure_logs(LogConfig())
    value = "private"
    try:
        float(value)
    except ValueError:
        logging.exception("a\nb", extra={"fields": {"user": "c\nd"}})
    first, *trace = capsys.readouterr().err.splitlines()
    assert first.endswith('ERROR a b user="c\\nd"')
    assert trace[-1] == "ValueError"
    assert value not in "".join(trace)


def test_sigterm_lets_work_end_but_does_not_wait_for_ever(watched, relay, papers):
    relay.clear()
    relay.delay("Query", 0.4)
    idle, busy, in_block, stuck, late, deaf = [RawClient(watched.port) for _ in range(6)]
    with idle, busy, in_block, stuck, late, deaf:
        for client in (late, deaf):  # their answers do not fit in the sockets
            client.ask(parse("SELECT $1::text"), SYNC)
            client.ask(bind(b"x" * 12_000_000), FLUSH, until="2")
            client.socket.sendall(execute() + SYNC)
        in_block.ask(query("BEGIN"))
        stuck.ask(query("BEGIN"))
        busy.socket.sendall(query("SELECT count(*) FROM papers"))
        assert relay.held.wait(10)
        watched.process.terminate()
        assert idle.ask().error["C"] == "57P01"
        assert watched.ops.get("/ready")[0] == 503
        with pytest.raises(ConnectionRefusedError):
            RawClient(watched.port)
        assert in_block.ask(query("SELECT 1; COMMIT")).kinds == "TDCCZ"
        assert busy.ask().kinds == "TDCZ"
        assert late.ask().kinds == "DCZ"
        assert [each.ask().error["C"] for each in (busy, in_block, stuck)] == ["57P01"] * 3
        relay.clear()
        assert watched.process.wait(30) == 0
    assert "traceback" not in watched.log.read_text()
