"""The processes of a run, and the turns that contenders take in it."""

import pickle
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.optional import python_with
from benchmarks.recording import record
from tests.support.engine import running_engine
from tests.support.proxy import start_proxy

ROOT = Path(__file__).parents[1]
SDK, ASYNC_SDK, FLOOR = "pymilvus", "pymilvus, async", "bare gRPC call"
PREPARED, INLINED, CONNECTING = "pgmilvus, prepared", "pgmilvus, inlined", "pgmilvus, connecting"
NAIVE, MILVUSQL = "buenavista over pymilvus", "milvusql"
ARRAYS = {
    "float4[], binary, libpq": "Float4Binary",
    "float8[], binary, libpq": "Float8Binary",
    "float4[], text, libpq": "Float4Text",
    "float8[], text, libpq": "Float8Text",
    "float4[], binary, asyncpg": "PlainList",
}
_DIRECT = {SDK: "Sdk", ASYNC_SDK: "AsyncSdk", FLOOR: "BareGrpc"}
_PROXIED = {PREPARED: "Prepared", INLINED: "Inlined", CONNECTING: "Connecting", **ARRAYS}


class Disagreement(Exception):
    pass


@contextmanager
def program(module, *arguments, python=sys.executable):
    """One of our programs. Each ends when its standard input closes."""
    command = [python, "-m", f"benchmarks.{module}", *arguments]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        try:
            yield child
        finally:
            child.stdin.close()


@contextmanager
def replaying_milvus(shapes, replies_per_shape=3):
    with program("replay") as replay:
        with TemporaryDirectory() as folder, running_engine(folder) as engine:
            pickle.dump(record(engine.uri, shapes, replies_per_shape), replay.stdin)
        replay.stdin.flush()
        yield f"http://127.0.0.1:{int(replay.stdout.readline())}"


def _call(process, method, *arguments):
    pickle.dump((method, arguments), process.stdin)
    process.stdin.flush()
    result, failure = pickle.load(process.stdout)
    if failure:
        raise failure
    return result


def take_turns(contenders, rounds, rows):
    """Each round gives all the same work, and another goes first. Returns their measurements.

    A contender takes the round's number, and gives a measurement and its answers' fingerprints.
    Round 0 is a warm-up.
    """
    names, measured = list(contenders), defaultdict(list)
    for number in range(rounds + 1):
        first = number % len(names)
        turns = {name: contenders[name](number) for name in names[first:] + names[:first]}
        for name, (measurement, answers) in turns.items():
            if answers != turns[names[0]][1]:
                raise Disagreement(f"{name} and {names[0]} got different rows")
            if any(count != rows for count, _ in answers):
                raise Disagreement(f"{name} did not get {rows} rows")
            measured[name].append(measurement)
    return {name: measured[name][1:] for name in names}


class Arena(ExitStack):
    """Starts each process when it is first needed."""

    def __init__(self, milvus):
        super().__init__()
        self.milvus = milvus
        self._runners = {}
        self._searches = 0

    @cached_property
    def proxy(self):
        return self.enter_context(start_proxy(self.milvus))

    def numbers(self, rounds, size):
        """For the warm-up and each round, the numbers of searches that were not made before."""
        start, self._searches = self._searches, self._searches + (rounds + 1) * size
        return [range(first, first + size) for first in range(start, self._searches, size)]

    def runner(self, name):
        """A function that calls a method of the contender's `Runner`."""
        if name not in self._runners:
            self._runners[name] = self.enter_context(self._start(name))
        return self._runners[name]

    def _start(self, name):
        if name in _DIRECT:
            return running(_DIRECT[name], self.milvus)
        if name in _PROXIED:
            return running(_PROXIED[name], self.proxy.url)
        if name == MILVUSQL:
            return running("Milvusql", self.milvus, python_with("milvusql"))
        naive = program("naive_proxy", self.milvus, python=python_with("buenavista"))
        port = int(self.enter_context(naive).stdout.readline())
        return running("Inlined", f"postgresql://tester@127.0.0.1:{port}/default")


@contextmanager
def running(kind, address, python=sys.executable):
    with program("runner", kind, address, python=python) as process:
        _call(process, "ready")
        yield lambda *call: _call(process, *call)
