"""The ways in which drivers and libraries write."""

import asyncio
from pathlib import Path

import asyncpg
import pandas
import pytest
import sqlalchemy
from pgvector.sqlalchemy import VECTOR
from sqlalchemy import orm

from tests.support.java import jdbc_url, run_java
from tests.support.outcomes import rows


@pytest.fixture(params=["psycopg", "psycopg2"])
def engine(request, proxy):
    made = sqlalchemy.create_engine(proxy.url.replace("postgresql", f"postgresql+{request.param}"))
    yield made
    made.dispose()


def test_psycopg_in_its_default_mode(proxy, t):
    with proxy.connect(autocommit=False) as db:
        db.execute(f"DROP TABLE IF EXISTS {t}")
        db.execute(f"CREATE TABLE {t} (id bigserial PRIMARY KEY, body text, embedding vector(3))")
        db.cursor().executemany(
            f"INSERT INTO {t} (body, embedding) VALUES (%s, %s)",
            [("x", [1.0, 0.0, 0.0]), ("y", [0.0, 1.0, 0.0])],
        )
        db.commit()
        search = f"SELECT id, body FROM {t} ORDER BY embedding <=> %s LIMIT 1"
        assert rows(db, search, ["[0,1,0.1]"]) == [(2, "y")]


def test_jdbc_batches(proxy, db, t):
    assert (
        run_java(Path(__file__).with_name("Batches.java"), jdbc_url(proxy), t) == "300 1\n300 301\n"
    )
    assert rows(db, f"SELECT n, s, v FROM {t}") == [(n, "kept", f"[{n},1]") for n in range(300)]


def test_asyncpg(proxy, db, name):
    async def write():
        connection = await asyncpg.connect(proxy.url)
        await connection.executemany(f"INSERT INTO {name} VALUES ($1, $2)", [(1, "a"), (2, "b")])
        await connection.copy_records_to_table(name, records=[(3, None)])
        with pytest.raises(asyncpg.UniqueViolationError):
            await connection.fetchval(f"INSERT INTO {name} VALUES ($1) RETURNING id", 1)
        await connection.close()

    db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, s text)")
    asyncio.run(write())
    assert rows(db, f"SELECT * FROM {name}") == [(1, "a"), (2, "b"), (3, None)]


def test_pandas_appends(engine, db, t):
    frame = pandas.DataFrame({"s": ["a", None], "n": [1, 2], "v": ["[1,2]", "[3,4]"]})
    frame.to_sql(t, engine, if_exists="append", index=False)
    assert rows(db, f"SELECT * FROM {t}") == [(1, "a", 1, "[1,2]"), (2, None, 2, "[3,4]")]


def test_an_orm_session(engine, db, name):
    class Base(orm.DeclarativeBase):
        pass

    class Item(Base):
        __tablename__ = name
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        title: orm.Mapped[str]
        embedding = orm.mapped_column(VECTOR(2))

    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        items = [Item(title=title, embedding=[n, 1]) for n, title in enumerate("abc")]
        session.add_all(items)
        session.flush()
        items[0].title = "changed"
        session.delete(items[1])
        session.add(Item(title="d", embedding=[9, 1]))
        assert session.scalar(sqlalchemy.select(sqlalchemy.func.count(Item.id))) == 3
        session.commit()
        nearest = sqlalchemy.select(Item).order_by(Item.embedding.cosine_distance([2, 1])).limit(1)
        assert session.scalar(nearest) is items[2]
    assert rows(db, f"SELECT id, title FROM {name}") == [(1, "changed"), (3, "c"), (4, "d")]
