"""What an operator does with a running proxy: write its configuration, and look at it."""

import os
import time
import urllib.error
import urllib.request
from pathlib import Path

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from proxy.server.auth.scram import Verifier
from tests.support.raw import PASSWORD


def user(name, password=PASSWORD, **rights):
    """A [[users]] table."""
    table = {"name": name, "verifier": Verifier.of(password, os.urandom(16)).text(), **rights}
    lines = [f"{key} = {msgspec.json.encode(value).decode()}" for key, value in table.items()]
    return "\n".join(["[[users]]", *lines, ""])


def eventually(condition, seconds=20):
    """The condition's first true value."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never came true"
        time.sleep(0.02)
    return value


class Ops:
    """The ops port of a proxy that was started with ops_port=0."""

    def __init__(self, proxy):
        self.port = int(proxy.process.stdout.readline().split()[-1])

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{self.port}{path}", timeout=20) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [each for family in families for each in family.samples]
        return next(s.value for s in samples if (s.name, s.labels) == (f"pgmilvus_{name}", labels))


def memory(pid):
    """Resident bytes."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def children(pid):
    """Command lines by pid."""
    lists = [each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children")]
    return {int(each): _command(each) for each in " ".join(lists).split()}


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def is_running(pid):
    return bool(_command(pid))  # a zombie has none


def _command(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""
