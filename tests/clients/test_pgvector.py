"""pgvector-python with each of its drivers, used as with pgvector itself."""

import asyncio
from contextlib import closing

import asyncpg
import numpy
import pgvector.asyncpg
import pgvector.psycopg
import pgvector.psycopg2
import psycopg2
import pytest
import sqlalchemy
from pgvector import Bit, HalfVector, SparseVector, Vector
from pgvector.sqlalchemy import SPARSEVEC, VECTOR
from psycopg2.extras import execute_values
from sqlalchemy import orm

POINTS = numpy.random.default_rng(5).integers(1, 200, (30, 3)).astype("float32") / 64
QUERY = numpy.array([1, 0.25, 2], "float32")
ITEMS = [(key, Vector(each), SparseVector(each * [1, 0, 1])) for key, each in enumerate(POINTS, 1)]
CREATE = "CREATE TABLE items (id bigserial PRIMARY KEY, embedding vector(3), terms sparsevec(3))"
READ = "SELECT id, embedding, terms FROM items ORDER BY id"
DISTANCES = {
    "<->": lambda points: numpy.linalg.norm(points - QUERY, axis=1),
    "<#>": lambda points: -points @ QUERY,
    "<=>": lambda points: (
        1 - points @ QUERY / numpy.linalg.norm(points, axis=1) / numpy.linalg.norm(QUERY)
    ),
    "<+>": lambda points: numpy.abs(points - QUERY).sum(axis=1),
}
# With each index, one distance is Milvus's to search by, and the others take an exact scan.
INDEXES = [
    "hnsw (embedding vector_l2_ops)",
    "ivfflat (embedding vector_ip_ops) WITH (lists = 1)",
    "hnsw (embedding vector_cosine_ops) WITH (m = 16, ef_construction = 64)",
]


def nearest(operator, points=POINTS):
    distances = DISTANCES[operator](points)
    return [(at + 1, pytest.approx(distances[at], abs=1e-5)) for at in distances.argsort()[:5]]


def neighbours(operator, mark, column="embedding"):
    return f"SELECT id, {column} {operator} {mark} AS distance FROM items ORDER BY distance LIMIT 5"


@pytest.fixture(autouse=True)
def drop_items(db):
    yield
    db.execute("DROP TABLE IF EXISTS items")


@pytest.fixture
def conn(db):
    db.execute("CREATE EXTENSION IF NOT EXISTS vector")
    pgvector.psycopg.register_vector(db)
    db.execute(CREATE)
    return db


def copy_items(conn):
    with conn.cursor().copy("COPY items FROM STDIN WITH (FORMAT BINARY)") as copy:
        copy.set_types(["bigint", "vector", "sparsevec"])
        for item in ITEMS:
            copy.write_row(item)


@pytest.mark.parametrize("mark", ["%t", "%b"])
def test_psycopg_round_trip(conn, mark):
    insert = f"INSERT INTO items (embedding, terms) VALUES ({mark}, {mark})"
    conn.execute(insert, (POINTS[0], ITEMS[0][2]))
    conn.cursor().executemany(insert, [item[1:] for item in ITEMS[1:]])
    for sql in READ, "SELECT * FROM items":
        assert sorted(conn.execute(sql, binary=mark == "%b")) == ITEMS


@pytest.mark.parametrize("binary", [False, True])
def test_psycopg_compact_vectors_as_values(conn, binary):
    half, bits = HalfVector([1.5, -2]), Bit("10100000")
    mark = "%b" if binary else "%t"
    sql = f"SELECT {mark}::halfvec, {mark}::bit(8) <~> '10010000'"
    assert conn.execute(sql, (half, bits), binary=binary).fetchone() == (half, 2)


def test_psycopg_binary_copy(conn):
    copy_items(conn)
    with conn.cursor().copy("COPY items TO STDOUT WITH (FORMAT BINARY)") as copy:
        copy.set_types(["bigint", "vector", "sparsevec"])
        assert sorted(copy.rows()) == ITEMS


@pytest.mark.parametrize("index", INDEXES)
def test_psycopg_neighbours(conn, index):
    copy_items(conn)
    conn.execute(f"CREATE INDEX ON items USING {index}")
    conn.execute("SET hnsw.ef_search = 100")
    for operator in DISTANCES:
        assert conn.execute(neighbours(operator, "%s"), [QUERY]).fetchall() == nearest(operator)
        sql = f"SELECT * FROM items ORDER BY embedding {operator} %s LIMIT 5"
        assert conn.execute(sql, [QUERY]).fetchall() == [ITEMS[k - 1] for k, _ in nearest(operator)]


def test_psycopg_sparse_neighbours(conn):
    copy_items(conn)
    conn.execute("CREATE INDEX ON items USING hnsw (terms sparsevec_ip_ops)")
    for operator in DISTANCES:
        found = conn.execute(neighbours(operator, "%s", "terms"), [SparseVector(QUERY)])
        assert found.fetchall() == nearest(operator, POINTS * [1, 0, 1])


def test_psycopg2(proxy):
    with closing(psycopg2.connect(proxy.url)) as conn, conn.cursor() as cursor:
        cursor.execute("CREATE EXTENSION IF NOT EXISTS vector")
        pgvector.psycopg2.register_vector(conn)
        cursor.execute(CREATE)
        insert = "INSERT INTO items (embedding, terms) VALUES"
        cursor.execute(f"{insert} (%s, %s)", (POINTS[0], ITEMS[0][2]))
        execute_values(cursor, f"{insert} %s", [item[1:] for item in ITEMS[1:]])
        cursor.execute(f"CREATE INDEX ON items USING {INDEXES[0]}")
        conn.commit()
        cursor.execute(READ)
        assert cursor.fetchall() == ITEMS
        for operator in DISTANCES:
            cursor.execute(neighbours(operator, "%s"), [QUERY])
            assert cursor.fetchall() == nearest(operator)
        cursor.execute("SELECT array_agg(embedding ORDER BY id) FROM items")
        assert cursor.fetchone() == ([item[1] for item in ITEMS],)


def test_asyncpg(proxy):
    async def check(conn):
        await conn.execute("CREATE EXTENSION IF NOT EXISTS vector")
        await pgvector.asyncpg.register_vector(conn)
        await conn.execute(CREATE)
        insert = "INSERT INTO items (embedding, terms) VALUES ($1, $2)"
        await conn.execute(insert, POINTS[0].tolist(), ITEMS[0][2])
        await conn.executemany(insert, [item[1:] for item in ITEMS[1:10]])
        await conn.copy_records_to_table("items", records=ITEMS[10:])
        await conn.execute(f"CREATE INDEX ON items USING {INDEXES[1]}")
        assert list(map(tuple, await conn.fetch(READ))) == ITEMS
        for operator in DISTANCES:
            found = await conn.fetch(neighbours(operator, "$1"), QUERY)
            assert list(map(tuple, found)) == nearest(operator)
        vectors = [item[1] for item in ITEMS[:2]]
        sql = "SELECT array_agg(embedding ORDER BY id) FROM items WHERE embedding = ANY($1)"
        assert await conn.fetchval(sql, vectors) == vectors

    async def connect_and_check():
        async with asyncpg.create_pool(proxy.url, min_size=1) as pool, pool.acquire() as conn:
            await check(conn)

    asyncio.run(connect_and_check())


class Base(orm.DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    embedding = orm.mapped_column(VECTOR(3))
    terms = orm.mapped_column(SPARSEVEC(3))
    __table_args__ = (
        sqlalchemy.Index(
            "by_angle",
            "embedding",
            postgresql_using="hnsw",
            postgresql_with={"m": 16, "ef_construction": 64},
            postgresql_ops={"embedding": "vector_cosine_ops"},
        ),
    )


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy(proxy, driver):
    url = proxy.url.replace("postgresql", f"postgresql+{driver}")
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with orm.Session(engine) as session:
        session.execute(sqlalchemy.text("CREATE EXTENSION IF NOT EXISTS vector"))
        Base.metadata.create_all(engine)
        session.add_all(Item(embedding=embedding, terms=terms) for _, embedding, terms in ITEMS)
        session.commit()
        first = session.get(Item, 1)
        assert (Vector(first.embedding), first.terms) == ITEMS[0][1:]
        methods = "l2_distance", "max_inner_product", "cosine_distance", "l1_distance"
        for operator, method in zip(DISTANCES, methods, strict=True):
            distance = getattr(Item.embedding, method)(QUERY)
            found = session.execute(sqlalchemy.select(Item, distance).order_by(distance).limit(5))
            assert [(item.id, value) for item, value in found] == nearest(operator)
        close = sqlalchemy.select(Item.id).filter(Item.embedding.l2_distance(QUERY) < 1.5)
        assert sorted(session.scalars(close)) == list(
            numpy.flatnonzero(DISTANCES["<->"](POINTS) < 1.5) + 1
        )
    Base.metadata.drop_all(engine)
    assert not sqlalchemy.inspect(engine).has_table("items")
