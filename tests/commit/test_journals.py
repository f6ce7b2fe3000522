"""The journal as a file: who may read it, and what happens if it is torn, damaged or foreign."""

import os
import resource
import signal
import stat
from contextlib import closing

import pytest

from tests.support.crashes import LOST, Case, running_rig, two_tables
from tests.support.engine import embedded_only
from tests.support.operator import children, eventually
from tests.support.outcomes import copy_in, outcome, rows
from tests.support.proxy import refused

pytestmark = [embedded_only, pytest.mark.slow]

KIND = two_tables()
FIRST_LINE = b"pgmilvus journal 1\n"
START = len(FIRST_LINE) + 8


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with running_rig(tmp_path_factory.mktemp("rig"), milvus_only_writer=True) as started:
        yield started


def at_insert(rig, *, is_after):
    """A commit that is stopped at its first write."""
    points = rig.points(KIND)
    return Case(KIND, next(e for e in points if e.method == "Insert" and e.is_after == is_after))


def journal_of(rig, case):
    return next(each for each in rig.journals if case.trail.prefix.encode() in each.read_bytes())


def test_only_its_owner_may_read_it(rig):
    cases = rig.begin([at_insert(rig, is_after=True)])
    (path,) = rig.journals
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent, rig.state_folder)]
    assert modes == [0o600, 0o700, 0o700]
    assert path.read_bytes().startswith(FIRST_LINE)
    rig.wire.release()
    rig.judge(cases)


def test_what_a_loss_of_power_tears_before_the_sync_is_undone(rig):
    cases = rig.begin([at_insert(rig, is_after=False) for _ in range(24)])
    rig.kill_proxy()
    paths = [journal_of(rig, case) for case in cases]
    for number, path in enumerate(paths[1:]):
        data = FIRST_LINE + bytes(8) + path.read_bytes()[START:]
        place = len(data.rstrip(b"\0")) * number // len(paths)
        rest = b"\xff" * 16 + data[place + 16 :] if number % 2 else b""  # a block is missing
        path.write_bytes(data[:place] + rest)
        os.utime(path, (0, 0))
    rig.start_proxy()
    rig.judge(cases)
    assert [case.is_written for case in cases] == [True] + [False] * 23


def test_damage_is_never_taken_for_the_end(rig):
    cut, flipped = cases = rig.begin([at_insert(rig, is_after=True) for _ in range(2)])
    rig.kill_proxy()
    whole = {case: journal_of(rig, case).read_bytes() for case in cases}
    middle = len(whole[cut]) // 2
    journal_of(rig, cut).write_bytes(whole[cut][:middle])
    with journal_of(rig, flipped).open("r+b") as file:
        os.pwrite(file.fileno(), bytes([whole[flipped][middle] ^ 1]), middle)
    rig.start_proxy()
    with rig.proxy.connect() as db:
        assert outcome(db, "SELECT * FROM elsewhere") == "42P01"
        for case in cases:
            with refused("XX001", "damaged"):
                db.execute(f"SELECT * FROM {case.trail.prefix}b")
            with journal_of(rig, case).open("r+b") as file:
                file.write(whole[case])
    rig.judge(cases)
    assert cut.is_written and flipped.is_written


def test_a_journal_of_a_later_release_is_left_alone_and_holds_all_tables_up(rig):
    cases = rig.begin([at_insert(rig, is_after=True)])
    rig.kill_proxy()
    whole = rig.journals[0].read_bytes()
    rig.journals[0].write_bytes(later := whole.replace(b"journal 1", b"journal 2"))
    rig.start_proxy()
    with rig.proxy.connect() as db, refused("55000", "unknown format"):
        db.execute("SELECT * FROM elsewhere")
    assert [each.read_bytes() for each in rig.journals] == [later]
    rig.journals[0].write_bytes(whole)
    rig.judge(cases)


@pytest.mark.parametrize("room", [10, 60, 1120, 50_000, 120_000])
def test_without_room_for_it_nothing_is_written_and_nothing_waits(rig, room):
    data, pid = b"".join(b"%d\t[1,2]\n" % key for key in range(9000)), rig.proxy.process.pid
    with rig.proxy.connect() as db:
        db.execute("CREATE TABLE cramped (id bigint PRIMARY KEY, v vector(2))")
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (room, before[1]))
        with refused("53100", "journal"):
            copy_in(db, "COPY cramped FROM STDIN", data)
        db.execute("INSERT INTO cramped VALUES (1, '[1,1]')")
        assert rows(db, "SELECT id FROM cramped") == [(1,)]
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
        db.execute("DROP TABLE cramped")
    rig.judge([])


def test_a_worker_finishes_the_commits_of_one_that_was_killed(tmp_path):
    kind = two_tables()
    with running_rig(tmp_path, workers=2) as rig:
        cases = rig.begin([Case(kind, point) for point in rig.points(kind) * 2])
        path = rig.journals[0]
        workers = children(rig.proxy.process.pid)
        os.kill(next(each for each in workers if has_open(each, path)), signal.SIGKILL)
        eventually(lambda: any(each.heard.done() for each in cases))
        rig.wire.release()
        rig.judge(cases)
        assert LOST in {each.heard.result() for each in cases}


def has_open(pid, path):
    with closing(os.scandir(f"/proc/{pid}/fd")) as descriptors:
        return any(os.path.realpath(each) == str(path) for each in descriptors)
