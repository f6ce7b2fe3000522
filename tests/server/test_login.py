"""Passwords and TLS, through real clients."""

import asyncio
import signal
import ssl
import subprocess
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import asyncpg
import psycopg
import pyodbc
import pytest

from tests.support.java import jdbc_url, run_java
from tests.support.operator import eventually, user
from tests.support.proxy import refused, start_proxy
from tests.support.raw import (
    PASSWORD,
    SSL_REQUEST,
    RawClient,
    message,
    query,
    sasl_first,
    startup,
)

ODD_PASSWORDS = {"prepared": "Ⅸ\u00a0pässword", "unpreparable": "bell\a\u00a0"}
USERS = "".join(
    [
        user("reader", read_only=True),
        user("tenant", databases=["tenant_db", "absent"]),
        user("own", milvus_token="own:s3cret-token"),
        *(user(name, password) for name, password in ODD_PASSWORDS.items()),
        *map(user, ("psql", "jdbc", "odbc", "asyncpg", "guessed", "known")),
    ]
)
# What is tried: the password, the sslmode, and the outcome.
ATTEMPTS = [
    (PASSWORD, "verify-full", "42"),
    (PASSWORD, "require", "42"),
    ("wrong", "require", "28P01"),
    (PASSWORD, "disable", "28000"),
]
WORDS = {"password authentication failed": "28P01", "only connections with TLS": "28000"}


@pytest.fixture(scope="module")
def secured(relay, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    files = SimpleNamespace(
        config=folder / "config.toml", log=folder / "log", certificate=folder / "tls/server.crt"
    )
    files.config.write_text(USERS)
    settings = {"user": "tester", "password": PASSWORD, "tls_folder": folder / "tls"}
    with start_proxy(
        relay.uri, "--config", files.config, log=files.log, tls_required=True, **settings
    ) as proxy:
        proxy.files = files
        yield proxy
    assert PASSWORD not in files.log.read_text()
    assert "Traceback" not in files.log.read_text()


def outcome(text):
    return next((sqlstate for words, sqlstate in WORDS.items() if words in text), text.strip())


def through_psql(proxy, password, mode):
    url = f"postgresql://psql:{password}@127.0.0.1:{proxy.port}/default?sslmode={mode}"
    url += f"&sslrootcert={proxy.files.certificate}"
    url += "&channel_binding=require" * (mode == "verify-full")
    done = subprocess.run(["psql", "-XAtc", "SELECT 42", url], capture_output=True, text=True)
    return outcome(done.stdout + done.stderr)


def through_odbc(proxy, password, mode):
    where = f"Driver={{PostgreSQL Unicode}};Server=127.0.0.1;Port={proxy.port};Database=default"
    tls = f"SSLmode={mode};pqopt={{sslrootcert={proxy.files.certificate}}}"
    try:
        with closing(pyodbc.connect(f"{where};UID=odbc;PWD={password};{tls}")) as connection:
            return str(connection.execute("SELECT 42").fetchval())
    except pyodbc.Error as error:
        return outcome(str(error))


def through_asyncpg(proxy, password, mode):
    url = f"postgresql://asyncpg:{password}@127.0.0.1:{proxy.port}/default?sslmode={mode}"

    async def ask():
        connection = await asyncpg.connect(f"{url}&sslrootcert={proxy.files.certificate}")
        answer = await connection.fetchval("SELECT 42")
        await connection.close()
        return str(answer)

    try:
        return asyncio.run(ask())
    except asyncpg.PostgresError as error:
        return error.sqlstate


@pytest.mark.parametrize("client", [through_psql, through_odbc, through_asyncpg])
@pytest.mark.parametrize(("password", "mode", "expected"), ATTEMPTS)
def test_a_client_needs_the_password_and_tls(secured, client, password, mode, expected):
    assert client(secured, password, mode) == expected


def test_pgjdbc_needs_the_password_and_tls(secured):
    base = (
        f"{jdbc_url(secured).partition('?')[0]}?user=jdbc&sslrootcert={secured.files.certificate}"
    )
    urls = [f"{base}&password={password}&sslmode={mode}" for password, mode, _ in ATTEMPTS]
    printed = run_java(Path(__file__).with_name("Login.java"), *urls)
    assert printed.split() == [expected for *_, expected in ATTEMPTS]


@pytest.mark.parametrize("name", ODD_PASSWORDS)
def test_passwords_are_prepared_as_libpq_prepares_them(secured, name):
    secured.connect(user=name, password=ODD_PASSWORDS[name]).close()


def test_pg_stat_ssl_tells_how_a_connection_is_encrypted(secured, db):
    own = "SELECT ssl, version, bits >= 128 FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    with secured.connect(user="psql", password=PASSWORD, sslmode="require") as connection:
        assert connection.execute(own).fetchall() == [(True, "TLSv1.3", True)]
    assert db.execute(own).fetchall() == [(False, None, None)]


def encrypted(proxy, alpn="postgresql"):
    """A raw client that has begun with TLS at once."""
    client = RawClient(proxy.port, log_in=False)
    context = ssl.create_default_context(cafile=proxy.files.certificate)
    context.set_alpn_protocols([alpn])
    client.file.close()
    client.socket = context.wrap_socket(client.socket, server_hostname="localhost")
    client.file = client.socket.makefile("rb")
    return client


def test_direct_tls_needs_the_right_alpn(secured):
    with secured.connect(sslmode="require", sslnegotiation="direct") as db:
        text = "é" * 300_000  # many records each way
        assert db.execute("SELECT %s::text", [text]).fetchone() == (text,)
    with encrypted(secured, "http/1.1") as client:
        assert client.ask(startup()) == []


def test_text_behind_an_ssl_request_is_not_taken_as_encrypted(secured):
    with RawClient(secured.port, log_in=False) as client:
        assert client.ask(SSL_REQUEST, startup()).error["C"] == "08P01"


def test_a_cancel_request_may_come_inside_tls(secured, relay, papers):
    relay.clear()
    relay.delay("Query", 30)
    with secured.connect(sslmode="require") as db, ThreadPoolExecutor() as pool:
        pool.submit(lambda: relay.held.wait(10) and db.cancel_safe())
        with refused("57014"):
            db.execute("SELECT count(*) FROM papers")
    relay.clear()


@pytest.mark.parametrize(
    ("mechanism", "first", "sqlstate"),
    [
        ("SCRAM-SHA-256", b"y,,n=,r=abc", "28000"),  # says that we did not offer to bind
        ("SCRAM-SHA-256", b"p=tls-server-end-point,,n=,r=abc", "08P01"),
        ("SCRAM-SHA-256-PLUS", b"n,,n=,r=abc", "08P01"),
        ("SCRAM-SHA-256-PLUS", b"p=tls-unique,,n=,r=abc", "08P01"),
        ("SCRAM-SHA-1", b"n,,n=,r=abc", "08P01"),
        ("SCRAM-SHA-256", b"\xff", "08P01"),
    ],
)
def test_a_wrong_opening_is_refused(secured, mechanism, first, sqlstate):
    with encrypted(secured) as client:
        assert client.ask(startup(), sasl_first(first, mechanism)).error["C"] == sqlstate


def test_a_login_bound_to_another_certificate_is_refused(secured):
    header = b"p=tls-server-end-point,,"
    with encrypted(secured) as client:
        client.ask(startup(), until="R")
        challenge = client.ask(sasl_first(header + b"n=,r=abc", "SCRAM-SHA-256-PLUS"), until="R")
        nonce = challenge.body("R")[4:].split(b",")[0]
        final = b"c=%b,%b,p=%b" % (b64encode(header + bytes(32)), nonce, b64encode(bytes(32)))
        assert "channel binding" in client.ask(message(b"p", final)).error["M"]


def test_a_query_cannot_take_the_place_of_the_password(secured):
    with encrypted(secured) as client:
        assert client.ask(startup(), query("SELECT 1")).kinds == "RE"


def test_an_unknown_user_looks_like_a_wrong_password(secured):
    def attempt(name):
        with encrypted(secured) as client:
            replies = client.log_in(name, "wrong")
        _, salt, iterations = replies[1][1].split(b",")
        shape = replies.kinds, len(salt), iterations, str(replies.error).replace(name, "")
        return shape, salt

    known, unknown, again, other = map(attempt, ("known", "nobody", "nobody", "no_one"))
    assert known[0] == unknown[0] == other[0]
    assert unknown[1] == again[1] != other[1]


def test_guessing_is_slowed_but_locks_nobody_out(secured):
    for _ in range(5):
        with encrypted(secured) as client:
            assert client.log_in("guessed", "wrong").error["C"] == "28P01"
    started = time.monotonic()
    secured.connect(user="guessed").close()
    assert time.monotonic() - started >= 0.5


def test_a_read_only_user_cannot_write(secured, papers):
    with secured.connect(user="reader") as db:
        assert db.execute("SELECT count(*) FROM papers").fetchone() == (120,)
        db.execute("SET default_transaction_read_only = off")
        with refused("42501", "read-only"):
            db.execute("DELETE FROM papers WHERE id = -1")


def test_a_forbidden_database_looks_like_one_that_is_not_there(secured, sdk):
    def error(database):
        with encrypted(secured) as client:
            return str(client.log_in("tenant", database=database).error).replace(database, "")

    sdk.create_database("tenant_db")
    try:
        with secured.connect(), secured.connect(user="tenant", dbname="tenant_db") as db:
            seen = db.execute("SELECT DISTINCT datname FROM pg_stat_activity").fetchall()
            assert seen == [("tenant_db",)]
        assert error("default") == error("absent") == error("nowhere") == error("postgres")
        assert "3D000" in error("default")
        assert "default" not in error("nowhere")
    finally:
        sdk.drop_database("tenant_db")


def test_a_user_may_have_own_credentials_for_milvus(secured, relay, papers):
    sql = "SELECT count(*) FROM papers"
    with secured.connect() as common, secured.connect(user="own") as own:
        common.execute(sql)
        assert "authorization" not in relay.metadata
        own.execute(sql)
        assert relay.metadata["authorization"] == b64encode(b"own:s3cret-token").decode()


def test_a_login_costs_no_call_once_the_databases_are_known(secured, relay):
    secured.connect().close()
    relay.clear()
    for database in ("default", "postgres"):
        secured.connect(dbname=database).close()
    assert relay.sent("ListDatabases") == []


def test_sighup_reloads_users_and_the_certificate_or_nothing(secured):
    def reload(text, awaited):
        files.config.write_text(text)
        secured.process.send_signal(signal.SIGHUP)
        eventually(lambda: awaited in files.log.read_text())

    files = secured.files
    strict = {"sslmode": "verify-full", "sslrootcert": files.certificate}
    with secured.connect(user="reader") as earlier:
        reload("users = 3", "nothing was reloaded")
        secured.connect(user="reader", **strict).close()
        old = files.certificate.rename(files.certificate.with_name("old.crt"))
        files.certificate.with_suffix(".key").unlink()
        reload(USERS.replace('"reader"', '"newcomer"'), "reloaded users")
        secured.connect(user="newcomer", channel_binding="require", **strict).close()
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            secured.connect(user="reader")
        with pytest.raises(psycopg.OperationalError, match="certificate verify failed"):
            secured.connect(**strict | {"sslrootcert": old})
        assert earlier.execute("SELECT 1").fetchone() == (1,)
