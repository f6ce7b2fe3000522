"""What a running proxy uses, seen from outside through Linux's /proc."""

import re
import time
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc")


def _processes(pid):
    """The process and its workers. The companion runs another program, and is left out."""
    program, found = (_PROC / f"{pid}/exe").resolve(), [pid]
    for children in _PROC.glob(f"{pid}/task/*/children"):
        with suppress(FileNotFoundError):  # the thread has ended
            for child in map(int, children.read_text().split()):
                if _program_of(child) == program:
                    found += _processes(child)
    return found


def _program_of(pid):
    with suppress(OSError):  # it has ended, or belongs to the companion's user
        return (_PROC / f"{pid}/exe").readlink()


def cpu_seconds(proxy):
    """Of all threads, user and system. The clock's number is what clock_getcpuclockid gives."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in _processes(proxy.process.pid))


def peak_megabytes(proxy):
    return sum(_megabytes(pid, "VmHWM") for pid in _processes(proxy.process.pid))


def engine_of(proxy):
    """The process id of its embedded engine."""
    children = _PROC.glob(f"{proxy.process.pid}/task/*/children")
    pids = [int(pid) for each in children for pid in each.read_text().split()]
    (engine,) = [pid for pid in pids if b"proxy.engine" in (_PROC / f"{pid}/cmdline").read_bytes()]
    return engine


def engine_megabytes(proxy):
    """The resident memory of its embedded engine, now and at its peak."""
    engine = engine_of(proxy)
    return _megabytes(engine, "VmRSS"), _megabytes(engine, "VmHWM")


def _megabytes(pid, name):
    return int(re.search(rf"{name}:\s*(\d+)", (_PROC / f"{pid}/status").read_text())[1]) / 1024
