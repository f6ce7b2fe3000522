"""Real proxies, each started as its users would start it."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import psycopg
import pytest

from tests.support.raw import PASSWORD
from tests.support.relay import Relay

PGMILVUS = [sys.executable, "-m", "proxy"]


@dataclass
class Proxy:
    process: subprocess.Popen
    port: int
    password: str | None = None  # of the user "tester"

    @property
    def url(self):
        login = f"tester:{self.password}" if self.password else "tester"
        return f"postgresql://{login}@127.0.0.1:{self.port}/default"

    def connect(self, **options):
        """A psycopg connection, in autocommit unless told otherwise."""
        return psycopg.connect(self.url, **{"autocommit": True, **options})

    def psql(self, *arguments, stdin=None):
        command = ["psql", "-X", self.url, *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=60)


@contextmanager
def start_proxy(milvus, *flags, log=None, **settings):
    """`settings` become variables: limits_portals=3 is PGMILVUS_LIMITS_PORTALS.

    `log` is the path of a file for its standard error.
    """
    variables = {f"PGMILVUS_{name.upper()}": str(value) for name, value in settings.items()}
    if milvus == os.environ.get("PGMILVUS_TEST_URI") and "PGMILVUS_TEST_TOKEN" in os.environ:
        variables["PGMILVUS_MILVUS_TOKEN"] = os.environ["PGMILVUS_TEST_TOKEN"]
        if "--config" not in flags:  # a proxy that holds credentials must have a login
            variables = {"PGMILVUS_USER": "tester", "PGMILVUS_PASSWORD": PASSWORD} | variables
    command = [*PGMILVUS, "serve", "--milvus", str(milvus), "--port", "0", *flags]
    with (
        log.open("w") if log else nullcontext() as stderr,
        subprocess.Popen(
            command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=stderr, text=True
        ) as process,
    ):
        try:
            ready = re.search(r" -p (\d+)", process.stdout.readline())
            assert ready, "the proxy did not start"
            yield Proxy(process, int(ready[1]), variables.get("PGMILVUS_PASSWORD"))
        finally:
            process.terminate()


@contextmanager
def proxy_on(release, milvus, faults=None, **settings):
    """A proxy in front of a relay of its own, and that relay."""
    settings = {"milvus_consistency": "Strong"} | settings
    with Relay(milvus, release, faults) as relay, start_proxy(relay.uri, **settings) as started:
        yield started, relay


@contextmanager
def refused(sqlstate, saying=""):
    """Expect an error whose message, detail or hint holds `saying`."""
    with pytest.raises(psycopg.Error) as caught:
        yield caught
    error = caught.value.diag
    words = f"{error.message_primary} {error.message_detail} {error.message_hint}"
    assert error.sqlstate == sqlstate, words
    assert saying in words


@pytest.fixture(scope="session")
def proxy(milvus_uri, request):
    """On the Milvus under test. With --release, the relay stands between them."""
    if request.config.getoption("release"):
        milvus_uri = request.getfixturevalue("relay").uri
    with start_proxy(milvus_uri, milvus_consistency="Strong") as started:
        yield started


@pytest.fixture(scope="session")
def relayed_proxy(relay):
    """A proxy that takes the relay for a server."""
    with start_proxy(relay.uri, milvus_consistency="Strong") as started:
        yield started


@pytest.fixture(scope="session", params=["proxy", "relayed_proxy"])
def either_proxy(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def db(proxy):
    with proxy.connect() as connection:
        yield connection
