"""Accounts come and go, and their companion servers with them."""

import sys
from contextlib import suppress

import psycopg
import pytest

from tests.support.operator import children, eventually, user
from tests.support.proxy import refused, start_proxy
from tests.support.raw import PASSWORD

CATALOG = "SELECT count(*) FROM pg_am"
# Room for one server beside the proxy's own. That limit has no setting.
_CRAMPED = """
import functools, runpy
from proxy import companion
companion.Limits = functools.partial(companion.Limits, owners=2)
runpy.run_module("proxy", run_name="__main__")
"""


@pytest.fixture(scope="module")
def tenants(milvus_uri, tmp_path_factory):
    config = tmp_path_factory.mktemp("tenants") / "config.toml"
    config.write_text("".join(user(name, databases=["default", name]) for name in "abc"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.proxy.PGMILVUS", [sys.executable, "-c", _CRAMPED])
        with start_proxy(milvus_uri, "--config", config, limits_accounts=2) as proxy:
            patch.undo()
            yield proxy


def unless_full(action, argument):
    """A session ends a moment after its client has left."""
    with suppress(psycopg.OperationalError):
        return action(argument)


def test_an_unused_account_gives_up_its_server(tenants):
    def connect(name):
        return tenants.connect(user=name, password=PASSWORD)

    def servers():
        return sum("unix_socket" in each for each in children(tenants.process.pid).values())

    with connect("b") as second:
        with connect("a") as first:
            first.execute(CATALOG)
            with refused("53300"):
                second.execute(CATALOG)
        eventually(lambda: unless_full(second.execute, CATALOG))
    eventually(lambda: servers() == 2)
    with connect("a"), eventually(lambda: unless_full(connect, "c")):  # closes the account of "b"
        eventually(lambda: servers() == 1)


def test_the_version_is_that_of_the_companion(embedded):
    with embedded.connect() as db:
        (real,) = db.execute(
            "SELECT setting FROM pg_settings WHERE name = 'server_version_num'"
        ).fetchone()
        assert db.info.server_version == int(real) > 150_000
        assert db.execute("RESET ALL; SHOW server_version_num").set_result(-1).fetchone() == (real,)
