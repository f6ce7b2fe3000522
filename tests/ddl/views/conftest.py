"""A database of its own, with a small table."""

from secrets import token_hex

import pytest

from tests.support.proxy import start_proxy


@pytest.fixture(scope="session")
def shelf(proxy):
    """The database's name."""
    name = f"shelf_{token_hex(4)}"
    with proxy.connect() as admin:
        admin.execute(f"CREATE DATABASE {name}")
        with proxy.connect(dbname=name) as db:
            db.execute(
                "CREATE TABLE books (id int PRIMARY KEY, title text, year int, v vector(2),"
                " words sparsevec GENERATED ALWAYS AS (bm25(title)) STORED)"
                " WITH (enable_dynamic_field = true)"
            )
            db.execute(
                "INSERT INTO books (id, title, year, v, color) VALUES"
                " (1, 'red fox', 2001, '[0,1]', '7'), (2, 'blue whale', 2002, '[1,1]', '8'),"
                " (3, 'fox and fox', 2003, '[1,0]', '9'), (4, 'grey owl', 2004, '[-1,0]', '9')"
            )
        yield name
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def db(proxy, shelf):
    with proxy.connect(dbname=shelf) as connection:
        yield connection


@pytest.fixture(scope="session")
def second_proxy(milvus_uri):
    with start_proxy(milvus_uri, milvus_consistency="Strong") as started:
        yield started
