"""Runs copies of a transaction, interrupts each at another point, and judges what is left."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

import psycopg

from tests.support.engine import running_engine
from tests.support.operator import eventually
from tests.support.outcomes import copy_in, outcome
from tests.support.proxy import start_proxy
from tests.support.relay import pairs
from tests.support.tripwire import Point, Trail, Tripwire, points_of

TAG, LOST, UNKNOWN = "its tag", "nothing", "40003"
SYSTEM = "_pgmilvus_system"
COLUMNS = "(id bigint PRIMARY KEY, n int, v vector(2))"
ROWS = "VALUES (1, 10, '[1,1]'), (2, NULL, '[1,2]'), (3, 30, '[1,3]')"


@dataclass(eq=False, repr=False)
class Kind:
    """A transaction on the tables @a and @b. A COPY is a pair of its statement and data."""

    name: str
    setup: list
    script: list  # its last item commits
    reads: list = field(default_factory=lambda: ["SELECT * FROM @a"])
    hears: str = TAG
    is_alone: bool = False  # each case has a database, as its statements look at all tables
    made: Trail = None  # that of the setup
    calls: list = None  # these three are seen in a run that nothing disturbs
    before: object = None
    after: object = None


def table(name):
    return f"CREATE TABLE {name} {COLUMNS}; INSERT INTO {name} {ROWS}"


def two_tables():
    script = [
        "BEGIN; INSERT INTO @a VALUES (4, 40, '[1,4]'); DELETE FROM @a WHERE id = 1",
        "UPDATE @b SET n = 0 WHERE id < 3; DELETE FROM @b WHERE id = 3",
        "COMMIT",
    ]
    reads = ["SELECT * FROM @a", "SELECT * FROM @b"]
    return Kind("two tables", [table("@a"), table("@b")], script, reads)


@dataclass(eq=False)
class Case:
    kind: Kind
    point: Point = None
    trail: Trail = field(default_factory=Trail)
    heard: object = None  # a future
    is_written: bool = False

    def __str__(self):
        return f"{self.kind.name}, stopped {self.point}, then {self.trail.point}"

    @property
    def database(self):
        return self.trail.prefix if self.kind.is_alone else "default"

    def run(self, db, items):
        for item in items:
            sql, *data = [item] if isinstance(item, str) else item
            sql = sql.replace("@", self.trail.prefix)
            copy_in(db, sql, *data) if data else db.execute(sql)

    def commit(self, db):
        with closing(db):
            try:
                self.run(db, self.kind.script[-1:])
            except psycopg.Error as error:
                return error.sqlstate or LOST
        return TAG


class Rig:
    """An engine, a tripwire in front of it, and one proxy after another in front of that."""

    def __init__(self, stack, folder, settings):
        self._stack, self.state_folder = stack, folder / "state"
        self._settings = {"state_folder": self.state_folder, "companion_programs": os.devnull}
        self._settings |= settings
        self.engine = stack.enter_context(running_engine(folder / "engine"))
        self._clients = stack.enter_context(ThreadPoolExecutor(1000))
        self.wire = stack.enter_context(closing(Tripwire(self.engine.uri)))
        self.start_proxy()

    @property
    def journals(self):
        return list(self.state_folder.glob("*/*"))

    def start_proxy(self):
        self.proxy = self._stack.enter_context(start_proxy(self.wire.uri, **self._settings))

    def kill_proxy(self):
        self.proxy.process.kill()
        self.proxy.process.wait()
        self.wire.release()

    def kill_engine(self):
        self.engine.kill()
        self.wire.release()

    def points(self, kind):
        """Where a commit of this kind can be stopped."""
        if kind.calls is None:
            untouched, case = Case(kind), Case(kind)
            self._make_databases([untouched])
            self.wire.follow(untouched.trail)
            kind.made = untouched.trail
            with self._connect(untouched) as db:
                untouched.run(db, kind.setup)
            self.begin([case])
            assert case.heard.result() == kind.hears, kind.name
            kind.calls = list(case.trail.calls)
            kind.before, kind.after = self._state(untouched), self._state(case)
            assert (kind.before != kind.after) == (kind.hears == TAG), kind.name
            self._drop([untouched, case])
        return points_of(kind.calls)

    def begin(self, cases, *, refuses=False):
        """Run each until it is held at its point, or has ended."""
        self._make_databases(cases)
        sessions = {case: self._connect(case) for case in cases}
        for case in cases:
            self.wire.replay(case.kind.made, case.trail, case.database)
        for case, db in sessions.items():
            case.run(db, case.kind.script[:-1])
        for case, db in sessions.items():
            case.trail.stop_at(case.point, refuses=refuses)
            self.wire.follow(case.trail)
            case.heard = self._clients.submit(case.commit, db)
            while wait([case.heard], 0.005).not_done and (refuses or not case.trail.is_stopped):
                pass
            self.wire.current = None
            assert not case.trail.is_missed, f"{case}: {case.trail.calls}"
        return cases

    def judge(self, cases):
        """Each is all there or not at all, as its client was told, and nothing else is left."""
        for case in cases:
            word, kind, found = case.heard.result(100), case.kind, self._state(case)
            either = [kind.before, kind.after]
            allowed = {TAG: [kind.after], LOST: either, UNKNOWN: either}.get(word, either[:1])
            is_right = found in allowed
            assert is_right, f"{case}: the client heard {word}, and there is {found!s:.900}"
            inserts = [data for method, data in case.trail.writes if method == "Insert"]
            assert len(set(inserts)) == len(inserts), f"{case}: a server would keep rows twice"
            case.is_written = found != kind.before
        eventually(lambda: not self.journals, 60)
        self._drop(cases)
        assert set(self.wire.ask("ShowCollections").collection_names) <= {SYSTEM}
        claims = {"collection_name": SYSTEM, "expr": "subject != ''", "output_fields": ["value"]}
        assert b"commits" not in self.wire.ask("Query", **claims).SerializeToString()

    def _connect(self, case):
        return self.proxy.connect(dbname=case.database)

    def _make_databases(self, cases):
        for case in (each for each in cases if each.kind.is_alone):
            self.wire.ask("CreateDatabase", db_name=case.database)

    def _state(self, case):
        """The rows as the proxy shows them at once, and the indexes as Milvus has them."""
        prefix = case.trail.prefix
        with self._connect(case) as db:
            rows = [outcome(db, each.replace("@", prefix)) for each in case.kind.reads]
        found = self.wire.ask("DescribeIndex", case.database, collection_name=f"{prefix}a")
        return [pairs(each.params)["index_type"] for each in found.index_descriptions], rows

    def _drop(self, cases):
        for case in cases:
            for name in "ab":
                table = case.trail.prefix + name
                self.wire.ask("DropCollection", case.database, collection_name=table)
            if case.kind.is_alone:
                left = self.wire.ask("ShowCollections", case.database).collection_names
                assert set(left) <= {SYSTEM}, str(case)
                self.wire.ask("DropCollection", case.database, collection_name=SYSTEM)
                self.wire.ask("DropDatabase", db_name=case.database)


@contextmanager
def running_rig(folder, **settings):
    with ExitStack() as stack:
        yield Rig(stack, folder, settings)
