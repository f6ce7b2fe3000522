"""Logins, roles and grants, with Milvus's own access control as the judge."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import grpc
import psycopg
import pytest
from pymilvus import MilvusClient, MilvusException

from tests.support.engine import TOKEN
from tests.support.operator import eventually
from tests.support.proxy import refused, start_proxy

PASSWORD = "first-secret"
SYSTEM = "_pgmilvus_system"
NEAREST = "SELECT id FROM notes ORDER BY v <-> '[1,0]' LIMIT 1"
NOTES = """CREATE TABLE notes (id serial PRIMARY KEY, n int NOT NULL, v vector(2) NOT NULL);
INSERT INTO notes (n, v) VALUES (1, '[1,0]'), (2, '[0,1]')"""


@pytest.fixture(scope="module")
def guarded(milvus_uri, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    settings = {"login": "milvus", "tls_folder": folder, "milvus_consistency": "Strong"}
    # With the slash it is not the suite's own URI, for which the proxy would be given a token.
    with start_proxy(f"{milvus_uri}/", **settings) as started:
        yield started


@pytest.fixture(scope="module")
def login(guarded):
    def connect(user, password=PASSWORD, database="rights"):
        return guarded.connect(user=user, password=password, dbname=database)

    return connect


@pytest.fixture(scope="module")
def admin(milvus_uri, sdk, login):
    """The SDK as root, in a database that has the table `notes`."""
    sdk.create_database("rights")
    with login(*TOKEN.split(":")) as root:
        root.execute(NOTES)
    client = MilvusClient(milvus_uri, token=TOKEN, db_name="rights")
    yield client
    client.close()
    with login(*TOKEN.split(":"), "default") as root:
        root.execute("DROP DATABASE rights WITH (FORCE)")


@pytest.fixture(scope="module")
def settle(milvus_uri, sdk):
    """Waits for earlier grants, which Milvus acknowledges first and enforces from a queue.

    A witness's own grant and revocation go through it too. A long queue is not kept in order.
    """
    marker = "witness", "Global", "ListResourceGroups", "*", "*"
    sdk.create_user("witness", PASSWORD)
    sdk.create_role("witness")
    sdk.grant_role("witness", "witness")
    witness = MilvusClient(milvus_uri, token=f"witness:{PASSWORD}")

    def is_allowed():
        with suppress(MilvusException, grpc.RpcError):
            return witness.list_resource_groups()

    def wait():
        sdk.grant_privilege(*marker)
        eventually(is_allowed, 60)
        sdk.revoke_privilege(*marker)
        eventually(lambda: not is_allowed(), 60)

    yield wait
    witness.close()
    sdk.drop_user("witness")
    sdk.drop_role("witness")


@pytest.fixture
def root(admin, login, settle):
    """Root's connection, and the user "ann". The test's users and roles are removed afterwards."""
    with login(*TOKEN.split(":")) as connection:
        send = connection.execute

        def execute(sql):
            cursor = send(sql)
            if re.search("GRANT|REVOKE|ROLE|RENAME|ALTER USER", sql):
                settle()
            return cursor

        connection.execute = execute
        connection.heard = []
        connection.add_notice_handler(lambda each: connection.heard.append(each.message_primary))
        connection.execute(f"CREATE USER ann PASSWORD '{PASSWORD}'")
        yield connection
        lasting = {"root", "admin", "public", "witness"}
        names = ", ".join({*admin.list_users(), *admin.list_roles()} - lasting)
        send(f"REVOKE ALL ON ALL TABLES IN SCHEMA public FROM {names}, PUBLIC")
        connection.execute(f"DROP ROLE {names}")


@pytest.fixture
def ann(root, login):
    with login("ann") as connection:
        yield connection


def grants(admin, role):
    listed = admin.describe_role(role, db_name="rights")["privileges"]
    found = {}
    for each in (each for each in listed if each["db_name"] == "rights"):
        found.setdefault(each["object_name"], set()).add(each["privilege"])
    return found


def psql(guarded, user, password, *commands):
    target = f"host=127.0.0.1 port={guarded.port} user={user} dbname=rights"
    flags = [part for each in commands for part in ("-c", each)]
    done = subprocess.run(
        ["psql", "-XAt", target, *flags],
        env=os.environ | {"PGPASSWORD": password},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert not done.stderr
    return done.stdout


def test_search_and_query_are_enough_to_read(guarded, admin, root, login, settle):
    admin.create_role("readers")
    admin.grant_role("ann", "readers")
    for privilege in "Search", "Query":
        admin.grant_privilege("readers", "Collection", privilege, "notes", "rights")
    settle()
    root.execute("CREATE VIEW firsts AS SELECT id FROM notes WHERE n = 1")
    admin.create_alias("notes", "memos")
    with login("ann") as ann:
        for query in NEAREST, "TABLE firsts", "SELECT id FROM memos WHERE n = 1":
            assert ann.execute(query).fetchall() == [(1,)]
        with refused("42501", "Insert"):
            ann.execute("INSERT INTO notes (n, v) VALUES (3, '[1,1]')")
        with refused("42501", "CreateCollection"):
            ann.execute("CREATE TABLE mine (id int PRIMARY KEY, v vector(2) NOT NULL)")
        with refused("42501", "Ownership"):
            ann.execute("GRANT INSERT ON notes TO ann")
    shown = psql(guarded, "ann", PASSWORD, r"\dt", r"\d notes", r"\l", r"\du", r"\dp notes")
    for part in "public|notes|table", "v|vector(2)", "rights|", "{readers}", "readers=r":
        assert part in shown
    admin.drop_alias("memos")
    root.execute("DROP VIEW firsts")


def test_the_example_in_the_docs(root):
    page = (Path(__file__).parents[2] / "docs" / "security.md").read_text()
    [example] = re.findall(r"```postgresql\n(.*?)```", page, re.DOTALL)
    root.execute(example.replace("dishes", "notes"))


def test_logins(root, login):
    login("ann", database="default").close()
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        login("ann", "another")
    with pytest.raises(psycopg.OperationalError, match='database "nowhere" does not exist'):
        login("ann", database="nowhere")


def test_each_privilege_allows_its_statement_and_no_other(root, ann):
    statements = {
        "SELECT": NEAREST.replace("notes", "scratch"),
        "INSERT": "INSERT INTO scratch (n, v) VALUES (3, '[1,1]')",
        "UPDATE": "UPDATE scratch SET n = 5",
        "DELETE": "DELETE FROM scratch",
    }
    root.execute(NOTES.replace("notes", "scratch"))
    for granted, count in zip(statements, (1, 1, 3, 3), strict=True):
        root.execute(f"GRANT {granted} ON scratch TO ann")
        for privilege, sql in statements.items():
            if privilege == granted:
                assert ann.execute(sql).rowcount == count
            else:
                with refused("42501", privilege):
                    ann.execute(sql)
        root.execute(f"REVOKE {granted} ON scratch FROM ann")
    assert root.execute("SELECT count(*) FROM scratch").fetchone() == (0,)
    root.execute("DROP TABLE scratch")


def test_revoke_leaves_what_the_other_grants_need(admin, root):
    shared = {"Query", "ShowPartitions"}
    root.execute("GRANT ALL ON notes TO ann; REVOKE SELECT, DELETE ON notes FROM ann")
    assert grants(admin, "ann") == {
        "notes": {"Insert", "Upsert", *shared},
        SYSTEM: {"Query", "Upsert", "Delete"},
    }
    root.execute("GRANT SELECT ON notes TO ann; REVOKE INSERT, UPDATE ON notes FROM ann")
    assert grants(admin, "ann") == {"notes": {"Search", *shared}}


def test_roles_and_public(guarded, root, ann, login):
    root.execute("CREATE ROLE staff; GRANT SELECT ON ALL TABLES IN SCHEMA public TO staff")
    root.execute(f"CREATE USER bob PASSWORD '{PASSWORD}' IN ROLE staff")
    with login("bob") as bob:
        assert bob.execute(NEAREST).fetchall() == [(1,)]
    for granting, revoking in [
        ("GRANT staff TO ann", "REVOKE staff FROM ann"),
        ("GRANT SELECT ON notes TO PUBLIC", "REVOKE SELECT ON notes FROM PUBLIC"),
    ]:
        root.execute(granting)
        assert ann.execute(NEAREST).fetchall() == [(1,)]
        root.execute(revoking)
        with refused("42501", "Search and Query"):
            ann.execute(NEAREST)
    shown = psql(guarded, *TOKEN.split(":"), r"\du", r"\dp notes").splitlines()
    assert any(each.startswith("bob|") and "{staff}" in each for each in shown)
    assert any(each.startswith("public|notes|table|staff=r|") for each in shown)
    with refused("2BP01", "table notes"):
        root.execute("DROP ROLE staff")


def test_the_ownership_privileges_are_enough_to_manage(admin, root, ann, settle):
    powers = [
        ("managers", "Global", f"{verb}Ownership", "*", "*")
        for verb in ("Select", "Create", "Manage", "Drop")
    ]
    root.execute("CREATE ROLE managers; GRANT managers TO ann; GRANT DELETE ON notes TO managers")
    for each in powers:
        admin.grant_privilege(*each)
    settle()
    try:
        ann.execute(f"CREATE USER bob PASSWORD '{PASSWORD}'; GRANT INSERT ON notes TO bob")
        assert grants(admin, "bob").keys() == {"notes", SYSTEM}
        with refused("42501", "UpdateUser"):
            ann.execute("ALTER USER bob PASSWORD 'another'")
        ann.execute("REVOKE ALL ON notes FROM bob; DROP USER bob")
        with refused("2BP01", "the SDK granted"):
            root.execute("DROP ROLE managers")
    finally:
        for each in powers:
            admin.revoke_privilege(*each)


def test_grants_end_with_their_database(admin, root, login):
    root.execute("CREATE DATABASE brief")
    with login(*TOKEN.split(":"), "brief") as there:
        there.execute("CREATE VIEW one AS SELECT 1")
        there.execute("GRANT SELECT ON one TO ann")
    assert admin.describe_role("ann", db_name="brief")["privileges"]
    root.execute("DROP DATABASE brief WITH (FORCE)")
    assert not admin.describe_role("ann", db_name="brief")["privileges"]


def test_grants_follow_a_rename_and_end_with_their_table(admin, root, ann):
    root.execute(NOTES.replace("notes", "old"))
    root.execute("GRANT SELECT, INSERT ON old TO ann")
    root.execute("ALTER TABLE old RENAME TO new")
    assert grants(admin, "ann").keys() == {"new", SYSTEM}
    ann.execute("INSERT INTO new (n, v) VALUES (3, '[1,1]')")
    assert ann.execute("SELECT count(*) FROM new").fetchone() == (3,)
    root.execute("DROP TABLE new")
    assert grants(admin, "ann") == {}


def test_passwords_and_login(admin, root, login, milvus_uri):
    def gets_in(password):
        with suppress(psycopg.OperationalError), login("ann", password) as ann:
            return ann.execute(NEAREST).fetchall() == [(1,)]
        return False

    root.execute("CREATE ROLE staff; GRANT staff TO ann; GRANT SELECT ON notes TO ann")
    with login("ann") as earlier, login("ann") as ann:
        ann.execute("ALTER USER CURRENT_USER PASSWORD 'second-secret'")
        with refused("28000"):
            earlier.execute(NEAREST)
    assert (gets_in(PASSWORD), gets_in("second-secret")) == (False, True)
    for unfit in "short", "long" * 20:
        with refused("22023"):
            root.execute(f"ALTER USER ann PASSWORD '{unfit}'")
    assert gets_in("second-secret")
    root.execute("ALTER USER ann PASSWORD 'third-secret'")
    assert (gets_in("second-secret"), gets_in("third-secret")) == (False, True)
    assert set(admin.describe_user("ann")["roles"]) == {"ann", "staff"}
    root.execute("REVOKE staff FROM ann; ALTER ROLE ann NOLOGIN")
    assert not gets_in("third-secret")
    root.execute(f"ALTER ROLE ann LOGIN PASSWORD '{PASSWORD}'")
    with login("ann") as ann:
        assert ann.execute(NEAREST).fetchall() == [(1,)]
        root.execute("REVOKE ALL ON notes FROM ann; DROP USER IF EXISTS nobody, ann")
        for sql in NEAREST, "SELECT relname FROM pg_class":
            with refused("28000"):
                ann.execute(sql)
    assert "ann" not in admin.list_roles()
    with pytest.raises(MilvusException):
        MilvusClient(milvus_uri, token=f"ann:{PASSWORD}", timeout=5).list_collections()
