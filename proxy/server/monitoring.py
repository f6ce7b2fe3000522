"""What an operator sees: log lines, and /metrics, /live and /ready on a port of their own.

Each worker counts in its row of shared memory, and the main process adds the rows up. Log lines
never have the values of users' statements.
"""

import asyncio
import json
import logging
import math
import re
import time
import traceback
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from proxy.config import Config, LogConfig
from proxy.errors import SqlError, StartupError, State
from proxy.milvus.engine import Engine
from proxy.milvus.rpc.channel import Endpoint
from proxy.server.auth.accounts import list_databases
from proxy.session.context import Context
from proxy.session.shared_memory import CONNECTIONS, METRICS, SESSIONS_BEGUN, SharedMemory
from sqlparse_ext import ParseError
from sqlparse_ext.lexer import Tokens

_STATEMENT_READ, _STATEMENT_SHOWN = 16_384, 1024
_NO_VALUES = ("word", "quoted", "parameter", "operator", "punctuation", "end")
_RUN_OF_VALUES = re.compile(r"\?(?:, ?\?){2,}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_MILLISECONDS = (0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000, 60_000, math.inf)
BUCKETS = tuple(each / 1000 for each in _MILLISECONDS)
ERROR_CLASSES = (*sorted({state[:2] for state in State if state >= "03"}), "other")
REFUSALS: dict[str, str] = {
    State.INVALID_PASSWORD: "password",
    State.TOO_MANY_CONNECTIONS: "limit",
    State.SYSTEM_ERROR: "milvus",
    "": "other",
}
MICROSECONDS, ROWS, FIRST_BUCKET = METRICS[:3]
FIRST_ERROR = FIRST_BUCKET + len(BUCKETS)
FIRST_REFUSAL = FIRST_ERROR + len(ERROR_CLASSES)
_MAX_REQUEST_BYTES = 8192
_MAX_CLIENTS = 64
_REQUEST_SECONDS = 5
_PROBE_SECONDS = 2
_TRUST_PROBE_SECONDS = 1
_HEAD = (
    "HTTP/1.1 {0.value} {0.phrase}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
    "Content-Length: {1}\r\nConnection: close\r\n\r\n"
)

_log = logging.getLogger(__name__)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(_entry(record))


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = _entry(record)
        head = " ".join(str(entry.pop(key)) for key in ("time", "level", "message"))
        trace = entry.pop("traceback", None)
        line = " ".join([head, *(f"{key}={json.dumps(value)}" for key, value in entry.items())])
        return _CONTROL.sub(" ", line) + (f"\n{trace}" if trace else "")


def configure_logs(config: LogConfig) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if config.format == "json" else _Text())
    # Libraries stay at "warning": below it, hpack and others log headers, credentials and all.
    level = logging.getLevelNamesMapping()[config.level.upper()]
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("proxy").setLevel(level)


def without_values(sql: str) -> str:
    """The start of a statement, without comments, and with `?` for each constant."""
    try:
        tokens = Tokens(sql[:_STATEMENT_READ])
    except ParseError as error:  # cut off inside a string
        return without_values(sql[: error.position]) + " ..."
    return _RUN_OF_VALUES.sub("?, ...", "".join(_masked(tokens)))[:_STATEMENT_SHOWN].strip()


def _masked(tokens: Tokens) -> Iterator[str]:
    for index, token in enumerate(tokens):
        if token.kind == "bracket" or token.key == "{":  # a list or a map that was cut off
            yield " ..."
            return
        if index and token.start > tokens[index - 1].end:
            yield " "
        is_value = token.kind not in _NO_VALUES or token.key in ("true", "false")
        yield "?" if is_value else tokens.text(index)


def _entry(record: logging.LogRecord) -> dict[str, object]:
    message = record.getMessage()
    if record.name == "asyncio":  # its further lines quote the exception
        message = message.partition("\n")[0]
    entry: dict[str, object] = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname,
        "message": message,
        **getattr(record, "fields", {}),
    }
    if record.exc_info and (error := record.exc_info[1]):
        # An exception's message often quotes a value. Its place and its type do not.
        entry["traceback"] = (
            "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
        )
    return entry


class Meter:
    __slots__ = ("_cells", "_slow")

    def __init__(self, memory: SharedMemory, config: LogConfig) -> None:
        self._cells = memory.own
        self._slow = config.slow_seconds or math.inf

    def statement(self, context: Context, text: str, seconds: float, rows: int) -> None:
        cells = self._cells
        cells[FIRST_BUCKET + bisect_left(BUCKETS, seconds)] += 1
        cells[MICROSECONDS] += int(seconds * 1e6)
        cells[ROWS] += rows
        if seconds >= self._slow:
            who = {"user": context.user, "database": context.database, "pid": context.pid}
            what = {"seconds": round(seconds, 3), "rows": rows, "statement": without_values(text)}
            _log.warning("slow statement", extra={"fields": who | what})

    def error(self, error: SqlError) -> None:
        kind = error.sqlstate[:2] if error.sqlstate[:2] in ERROR_CLASSES else "other"
        self._cells[FIRST_ERROR + ERROR_CLASSES.index(kind)] += 1

    def login_refused(self, user: str, host: str, error: SqlError) -> None:
        kind = error.sqlstate if error.sqlstate in REFUSALS else ""
        self._cells[FIRST_REFUSAL + list(REFUSALS).index(kind)] += 1
        fields = {"user": user[:64], "client": host, "sqlstate": str(error.sqlstate)}
        _log.warning("login refused", extra={"fields": fields | {"cause": REFUSALS[kind]}})


@dataclass
class _Totals(Collector):
    memory: SharedMemory
    milvus_up: bool

    def collect(self) -> Iterator[Metric]:
        def total(cell: int) -> int:
            return sum(self.memory.column(cell))

        yield GaugeMetricFamily("pgmilvus_milvus_up", "Whether Milvus answers", self.milvus_up)
        yield GaugeMetricFamily("pgmilvus_connections", "Open sessions", total(CONNECTIONS))
        yield CounterMetricFamily("pgmilvus_sessions", "Sessions begun", total(SESSIONS_BEGUN))
        yield CounterMetricFamily("pgmilvus_rows", "Rows sent to clients", total(ROWS))
        counts = accumulate(total(FIRST_BUCKET + each) for each in range(len(BUCKETS)))
        yield HistogramMetricFamily(
            "pgmilvus_statement_seconds",
            "Time to run a statement and send its rows",
            list(zip(map(floatToGoString, BUCKETS), counts, strict=True)),
            total(MICROSECONDS) / 1e6,
        )
        errors = CounterMetricFamily("pgmilvus_errors", "By SQLSTATE class", labels=["class"])
        for cell, kind in enumerate(ERROR_CLASSES, FIRST_ERROR):
            errors.add_metric([kind], total(cell))
        refused = CounterMetricFamily("pgmilvus_logins_refused", "By cause", labels=["cause"])
        for cell, cause in enumerate(REFUSALS.values(), FIRST_REFUSAL):
            refused.add_metric([cause], total(cell))
        yield from (errors, refused)


class Endpoints:
    def __init__(self, config: Config, milvus: Endpoint, memory: SharedMemory) -> None:
        self._config = config
        self._engine = Engine(milvus)
        self._memory = memory
        self._clients: dict[asyncio.StreamWriter, None] = {}  # the oldest first
        self.accepting = False  # whether the proxy takes clients
        self._probing = asyncio.Lock()
        self._milvus_up, self._probed = False, -math.inf

    async def start(self, cleanup: AsyncExitStack) -> int | None:
        """Listen, if that is wanted, and say on which port."""
        cleanup.push_async_callback(self._engine.close)
        cleanup.callback(asyncio.create_task(self._warn_if_unusable()).cancel)
        ops = self._config.ops
        if ops.port is None:
            return None
        try:
            server = await asyncio.start_server(
                self._serve, ops.host, ops.port, limit=_MAX_REQUEST_BYTES
            )
        except OSError as error:
            raise StartupError(
                f"cannot listen on {ops.host}:{ops.port}: {error.strerror}. Change ops.port."
            ) from None
        cleanup.callback(server.close)
        return int(server.sockets[0].getsockname()[1])

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._clients) >= _MAX_CLIENTS:
            oldest = next(iter(self._clients))
            del self._clients[oldest]
            oldest.close()
        self._clients[writer] = None
        with closing(writer), suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
            try:
                async with asyncio.timeout(_REQUEST_SECONDS):
                    method, target, _ = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
                    status, body = await self._answer(target.partition(b"?")[0])
            finally:
                self._clients.pop(writer, None)
            if not writer.is_closing():
                writer.write(_HEAD.format(status, len(body)).encode() + body * (method != b"HEAD"))

    async def _answer(self, path: bytes) -> tuple[HTTPStatus, bytes]:
        match path:
            case b"/live":
                return HTTPStatus.OK, b"live\n"
            case b"/ready" if not self.accepting:
                return HTTPStatus.SERVICE_UNAVAILABLE, b"starting or stopping\n"
            case b"/ready" if not await self._probe():
                return HTTPStatus.SERVICE_UNAVAILABLE, b"Milvus cannot be used\n"
            case b"/ready":
                return HTTPStatus.OK, b"ready\n"
            case b"/metrics":
                return HTTPStatus.OK, generate_latest(_Totals(self._memory, await self._probe()))
        return HTTPStatus.NOT_FOUND, b"there are /metrics, /live and /ready\n"

    async def _warn_if_unusable(self) -> None:
        try:
            await list_databases(self._engine)
        except SqlError as error:
            if not is_expected_refusal(self._config, error):
                advice = error.hint or "Run `pgmilvus check`."
                _log.warning("%s. Logins fail until that is put right. %s", error.message, advice)

    async def _probe(self) -> bool:
        async with self._probing:
            if time.monotonic() > self._probed + _TRUST_PROBE_SECONDS:
                try:
                    await list_databases(self._engine, _PROBE_SECONDS)
                    self._milvus_up = True
                except SqlError as error:
                    self._milvus_up = is_expected_refusal(self._config, error)
                self._probed = time.monotonic()
            return self._milvus_up


def is_expected_refusal(config: Config, error: SqlError) -> bool:
    """Whether Milvus has refused a proxy that needs no login, as all users bring their own."""
    own = [u.milvus_token or u.milvus_token_file or u.milvus_token_variable for u in config.users]
    has_password = config.password or config.password_file
    needs_none = config.login == "milvus" or (bool(own) and all(own) and not has_password)
    return needs_none and error.sqlstate == State.INVALID_AUTHORIZATION_SPECIFICATION
