"""Logins that Milvus judges. The engine checks no password, so a relay in front of it does."""

import subprocess
from base64 import b64decode

import grpc
import psycopg
import pytest

from tests.support.operator import eventually
from tests.support.proxy import PGMILVUS, refused, start_proxy
from tests.support.relay import Refusal, Relay

COUNT = "SELECT count(*) FROM papers"


class GuardedRelay(Relay):
    """Has users, of whom only "alice" may know of any collection."""

    def clear(self):
        super().clear()
        self.tokens = {"alice:a", "bob:b", "carol:c", "dave:d:e"}
        self.denied = ()

    def _run_hooks(self, method, context):
        token = b64decode(dict(context.invocation_metadata()).get("authorization", "")).decode()
        if self.tokens and token not in self.tokens:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "auth check failure")
        is_public = method in ("ListDatabases", "GetVersion") and method not in self.denied
        if token != "alice:a" and not is_public:
            raise Refusal(1401, "permission deny")


@pytest.fixture(scope="module")
def milvus(milvus_uri):
    guarded = GuardedRelay(milvus_uri)
    yield guarded
    guarded.close()


@pytest.fixture(scope="module")
def shared_proxy(milvus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    with start_proxy(milvus.uri, login="milvus", tls_folder=folder, limits_accounts=2) as started:
        yield started


@pytest.fixture
def connect(shared_proxy, milvus):
    milvus.clear()
    return lambda user, password, mode="require": shared_proxy.connect(
        user=user, password=password, sslmode=mode
    )


def test_milvus_decides_and_no_cache_tells_another_user(connect, papers):
    with connect("alice", "a") as alice, connect("bob", "b") as bob:
        assert alice.execute(COUNT).fetchone() == (120,)
        with refused("42501"):
            bob.execute(COUNT)
        with refused("42501"):
            bob.execute("SELECT * FROM papers LIMIT 0")


@pytest.mark.parametrize("login", [("alice", "b"), ("nobody", "a"), ("dave:d", "e")])
def test_a_wrong_login_is_refused(connect, login):
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        connect(*login)


def test_a_denial_proves_the_password(connect, milvus):
    milvus.denied = ("ListDatabases", "GetVersion")
    connect("carol", "c").close()


def test_no_password_is_asked_for_without_tls(connect, milvus):
    with pytest.raises(psycopg.OperationalError, match="TLS"):
        connect("alice", "a", "disable")
    assert milvus.requests == []


def test_each_login_is_checked_anew(connect, milvus):
    with connect("alice", "a"):
        milvus.tokens.remove("alice:a")
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            connect("alice", "a")
        milvus.tokens.clear()
        with pytest.raises(psycopg.OperationalError, match="accepts any password"):
            connect("alice", "a")


def test_accounts_are_bounded_and_unused_ones_give_way(connect):
    def carol_gets_in():
        try:
            connect("carol", "c").close()
        except psycopg.OperationalError as error:
            return "limits.accounts" not in str(error) and pytest.fail(str(error))
        return True

    with connect("alice", "a"):
        with connect("bob", "b"):
            assert not carol_gets_in()
        eventually(carol_gets_in)


def test_a_server_that_checks_no_password_is_refused_at_start(relay, tmp_path):
    (tmp_path / "config.toml").write_text('login = "milvus"\n[tls]\nfolder = "tls"')
    command = [*PGMILVUS, "serve", "--config", "config.toml", "--port", "0", "--milvus", relay.uri]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "accepts any password" in done.stderr
