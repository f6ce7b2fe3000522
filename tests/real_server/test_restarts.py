"""A server that is killed and started again: first as it was, and then with TLS."""

import subprocess

import psycopg
import pytest

from tests.support.engine import TOKEN
from tests.support.milvus_server import PORT, START_SECONDS
from tests.support.operator import eventually
from tests.support.outcomes import rows
from tests.support.proxy import refused, start_proxy


def test_a_session_outlasts_a_restart(server, db, name):
    db.execute(f"CREATE TABLE {name} (id bigint PRIMARY KEY, v vector(2) NOT NULL)")
    db.execute(f"INSERT INTO {name} VALUES (1, '[1,1]')")
    db.execute(f"BEGIN; INSERT INTO {name} VALUES (2, '[2,2]')")
    server.kill()
    try:
        with refused("58000", "cannot connect"):  # and not 40003
            db.execute("COMMIT")
        with refused("58000", "unavailable"):
            db.execute(f"SELECT id FROM {name}")
    finally:
        server.launch()
    failures = set()

    def is_written():
        try:
            return db.execute(f"INSERT INTO {name} VALUES (3, '[3,3]')")
        except psycopg.Error as error:
            failures.add((error.sqlstate, str(error)))

    eventually(is_written, START_SECONDS)
    print(failures)
    assert {sqlstate for sqlstate, _ in failures} <= {"58000"}
    assert rows(db, f"SELECT id FROM {name}") == [(1,), (3,)]
    assert rows(db, f"SELECT count(*) FROM {name}") == [(2,)]


@pytest.fixture(scope="module")
def tls(server, tmp_path_factory):
    """A proxy's settings for the server, which now asks for a client's certificate too."""
    folder = tmp_path_factory.mktemp("tls")
    key, cert = str(folder / "key.pem"), str(folder / "cert.pem")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=milvus.test"
    command = f"openssl {request} -addext subjectAltName=DNS:milvus.test".split()
    subprocess.run([*command, "-keyout", key, "-out", cert], check=True, capture_output=True)
    server.kill()
    server.start(tls_mode=2, server_pem_path=cert, server_key_path=key, ca_pem_path=cert)
    files = {"ca_file": cert, "cert_file": cert, "key_file": key, "server_name": "milvus.test"}
    return {f"milvus_{name}": value for name, value in files.items()}


def secure_proxy(settings):
    login = {"user": "tester", "password": "ours", "milvus_token": TOKEN}
    return start_proxy(f"https://127.0.0.1:{PORT}/", **login, **settings)


def test_statements_run_over_mutual_tls(tls):
    with secure_proxy(tls) as proxy, proxy.connect() as db:
        db.execute("CREATE TABLE secure (id bigint PRIMARY KEY, v vector(2) NOT NULL)")
        db.execute("INSERT INTO secure VALUES (1, '[1,0]'), (2, '[0,1]')")
        assert rows(db, "SELECT id FROM secure ORDER BY v <=> '[0,2]' LIMIT 1") == [(2,)]


@pytest.mark.parametrize(
    ("left_out", "saying"),
    [
        (["ca_file"], "certificate verify failed"),
        (["server_name"], "certificate verify failed"),
        (["cert_file", "key_file"], "Milvus is unavailable"),
    ],
)
def test_tls_is_checked_in_both_directions(tls, left_out, saying):
    settings = {name: v for name, v in tls.items() if name.removeprefix("milvus_") not in left_out}
    with secure_proxy(settings) as proxy, pytest.raises(psycopg.OperationalError, match=saying):
        proxy.connect()
