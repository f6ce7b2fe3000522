"""The Milvus under test: the embedded engine, or the server at PGMILVUS_TEST_URI."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from urllib.parse import urlsplit

import pytest

from tests.support.operator import children, eventually

os.environ["PYTHON_DOTENV_DISABLED"] = "1"
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
from pymilvus import MilvusClient

EXTERNAL_URI = os.environ.get("PGMILVUS_TEST_URI")
TOKEN = os.environ.get("PGMILVUS_TEST_TOKEN")
_NUMBERS = count()

embedded_only = pytest.mark.skipif(bool(EXTERNAL_URI), reason="tests the embedded engine")


@dataclass
class RunningEngine:
    supervisor: subprocess.Popen
    uri: str

    @property
    def pid(self):
        return next(iter(children(self.supervisor.pid)), None)

    def kill(self):
        """SIGKILL, and then wait until it has been started again."""
        os.kill(killed := self.pid, signal.SIGKILL)
        eventually(lambda: self.pid not in (None, killed) and self._listens(), 60)

    def _listens(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", urlsplit(self.uri).port))


def collections(client):
    """What the SDK lists, without the collection in which proxies keep their claims."""
    return [name for name in client.list_collections() if name != "_pgmilvus_system"]


@contextmanager
def running_engine(folder, **environment):
    command = [sys.executable, "-m", "proxy", "engine", str(folder), "--port", "0"]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stdout.readline()
            assert "ready" in ready, "the engine did not start"
            yield RunningEngine(process, ready.split()[-1])
        finally:
            process.terminate()


@pytest.fixture(scope="session")
def milvus_uri(tmp_path_factory):
    if EXTERNAL_URI:
        yield EXTERNAL_URI
        return
    with running_engine(tmp_path_factory.mktemp("engine")) as engine:
        yield engine.uri


@pytest.fixture(scope="session")
def sdk(milvus_uri):
    client = MilvusClient(milvus_uri, token=TOKEN or "")
    yield client
    client.close()


@pytest.fixture
def name(sdk):
    """A free name for a collection or table, which is dropped after the test."""
    free = f"scratch_{next(_NUMBERS)}"
    yield free
    sdk.drop_collection(free)
