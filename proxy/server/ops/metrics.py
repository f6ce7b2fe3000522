"""Counts what each worker does, logs what is worth it, and prints the sums for Prometheus."""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from proxy.config import LogConfig
from proxy.errors import SqlError, State
from proxy.server.ops.logs import without_values
from proxy.session.context import Context
from proxy.session.shared_memory import CONNECTIONS, METRICS, SESSIONS_BEGUN, SharedMemory

BUCKETS = (
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    10,
    60,
    math.inf,
)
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

_log = logging.getLogger(__name__)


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


class _Totals(Collector):
    def __init__(self, memory: SharedMemory, milvus_up: bool) -> None:
        self._memory = memory
        self._milvus_up = milvus_up

    def collect(self) -> Iterator[Metric]:
        total = self._total
        yield GaugeMetricFamily("pgmilvus_milvus_up", "Whether Milvus answers", self._milvus_up)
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
        yield self._fill(errors, FIRST_ERROR, ERROR_CLASSES)
        refused = CounterMetricFamily("pgmilvus_logins_refused", "By cause", labels=["cause"])
        yield self._fill(refused, FIRST_REFUSAL, REFUSALS.values())

    def _fill(self, family: CounterMetricFamily, first: int, labels: Iterable[str]) -> Metric:
        for cell, label in enumerate(labels, first):
            family.add_metric([label], self._total(cell))
        return family

    def _total(self, cell: int) -> int:
        return sum(self._memory.column(cell))


def exposition(memory: SharedMemory, *, milvus_up: bool) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Totals(memory, milvus_up))
    return generate_latest(registry)
