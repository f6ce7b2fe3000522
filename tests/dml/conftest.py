import psycopg
import pytest


@pytest.fixture
def t(db, name):
    """An empty table of a common shape."""
    db.execute(f"CREATE TABLE {name} (id bigserial PRIMARY KEY, s text, n int, v vector(2))")
    return name


@pytest.fixture
def other(proxy):
    with proxy.connect() as connection:
        yield connection


@pytest.fixture
def oracle(postgres):
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute("CREATE SCHEMA changes; SET search_path = changes")
        yield connection
        connection.execute("ROLLBACK; DROP SCHEMA changes CASCADE")
