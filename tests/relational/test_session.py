"""Dialogues with cursors, temporary tables, settings and COPY, against a real PostgreSQL."""

import asyncio

import asyncpg
import psycopg
import pytest

from tests.support.proxy import refused

NATIVE, SORTED = "SELECT id FROM shops", "SELECT id FROM shops ORDER BY id"
FORWARD = """FETCH 2 c; FETCH c; MOVE 2 c; FETCH RELATIVE 2 c; FETCH ABSOLUTE 9 c; SAVEPOINT s;
    FETCH 1 c; ROLLBACK TO s; FETCH ALL c; FETCH c; MOVE ALL c; CLOSE c; FETCH c; ROLLBACK"""
SCROLLING = """FETCH LAST c; FETCH PRIOR c; FETCH BACKWARD 3 c; FETCH 0 c; MOVE ABSOLUTE 0 c;
    FETCH ABSOLUTE -2 c; FETCH RELATIVE -4 c; MOVE BACKWARD ALL c; FETCH FIRST c; COMMIT; FETCH c"""
HELD = "FETCH 2 c; COMMIT; FETCH 2 c; BEGIN; FETCH c; ROLLBACK; FETCH c; CLOSE ALL; FETCH c"
DIALOGUES = [
    *(f"BEGIN; DECLARE c CURSOR FOR {query}; {FORWARD}" for query in (NATIVE, SORTED)),
    *(f"BEGIN; DECLARE c SCROLL CURSOR FOR {query}; {SCROLLING}" for query in (NATIVE, SORTED)),
    *(f"BEGIN; DECLARE c CURSOR WITH HOLD FOR {query}; {HELD}" for query in (NATIVE, SORTED)),
    f"DECLARE c CURSOR FOR {SORTED}; DECLARE c BINARY CURSOR WITH HOLD FOR {SORTED}; FETCH 2 c",
    f"""BEGIN; DECLARE a CURSOR FOR {SORTED}; SAVEPOINT s; DECLARE b CURSOR FOR {SORTED}; FETCH b;
    SELECT sum(1 / (id - 1)) FROM shops; FETCH a; ROLLBACK TO s; FETCH a; SELECT max(id) FROM shops;
    DECLARE b CURSOR WITH HOLD FOR {SORTED}; FETCH b; DECLARE b CURSOR FOR SELECT 1;
    END; FETCH b""",
    """PREPARE p (int, text) AS SELECT sum(id), $2 FROM sales WHERE units > $1; EXECUTE p (3, 'x');
    EXECUTE p (1 + 1, NULL); EXECUTE p (1); EXECUTE p ('x', 'y'); PREPARE p AS SELECT 1;
    PREPARE q AS SELECT name FROM shops WHERE id = $1; EXECUTE q (2); EXECUTE q ('3');
    DEALLOCATE p; EXECUTE p (1, 2); DEALLOCATE ALL; EXECUTE q (1)""",
    """PREPARE p (inet, date, int[]) AS SELECT $1, $2, $3; EXECUTE p ('::1', '2024-01-02', '{1}');
    PREPARE q (float8) AS SELECT $1; EXECUTE q (sqrt(4)); EXECUTE q (1.5)""",
    """CREATE TEMP TABLE t (k serial PRIMARY KEY, shop bigint);
    INSERT INTO t (shop) VALUES (2), (4);
    INSERT INTO t (shop) SELECT id FROM shops WHERE id > 10 ORDER BY id RETURNING k;
    SELECT k, name FROM t JOIN shops ON id = shop ORDER BY k; CREATE INDEX i ON t (shop); ANALYZE t;
    UPDATE t SET shop = units FROM sales WHERE sales.id = k; SELECT * FROM t ORDER BY k;
    DELETE FROM t USING shops h WHERE h.id = k AND city = 'Oslo'; INSERT INTO t VALUES (9), (9);
    ALTER TABLE t ADD note text; TABLE pg_temp.t ORDER BY 1; DROP INDEX i; TRUNCATE t; DROP TABLE t;
    SELECT * FROM t""",
    """PREPARE p AS SELECT count(*) FROM shops;
    SELECT id, name INTO TEMP shops FROM shops WHERE id < 3;
    EXECUTE p; DELETE FROM shops WHERE id = 1; SELECT * FROM shops;
    SELECT count(*) FROM public.shops; DROP TABLE shops; EXECUTE p""",
    """BEGIN; CREATE TEMP TABLE a AS SELECT item FROM sales; SAVEPOINT s; DROP TABLE a;
    CREATE TEMP TABLE b (x int); ROLLBACK TO s; SELECT count(item) FROM a; SELECT * FROM b;
    ROLLBACK TO s; COMMIT; BEGIN; DELETE FROM a; ROLLBACK; SELECT max(item) FROM a; DISCARD TEMP;
    SELECT * FROM a""",
    """BEGIN; CREATE TEMP TABLE a (x int) ON COMMIT DROP; INSERT INTO a VALUES (1); TABLE a; COMMIT;
    TABLE a; CREATE LOCAL TEMPORARY TABLE "#T 1" (x int) ON COMMIT PRESERVE ROWS; BEGIN READ ONLY;
    INSERT INTO "#T 1" VALUES (1); SAVEPOINT s; CREATE TEMP TABLE b (x int); ROLLBACK TO s; COMMIT;
    TABLE "#T 1"; DISCARD ALL; TABLE "#T 1" """,
    """SELECT set_config('TimeZone', 'Asia/Tokyo', false); SELECT min(sold) FROM sales;
    CREATE TEMP TABLE t (x int); BEGIN; SET LOCAL TIME ZONE 'Europe/Oslo'; INSERT INTO t VALUES (1);
    SELECT min(sold) FROM sales; ROLLBACK; SELECT min(sold) FROM sales; RESET ALL;
    SELECT min(sold) FROM sales; SELECT set_config('app.shop', max(id)::text, false) FROM shops;
    SHOW app.shop; SELECT name FROM shops WHERE id = current_setting('app.shop')::int;
    SELECT current_setting('app.none', true); SET statement_timeout = '9s';
    SELECT upper(current_setting('statement_timeout')); SELECT set_config('nothing', 'x', false)""",
    """SHOW block_size; SHOW default_text_search_config_x; SET enable_hashjoin = off;
    SHOW enable_hashjoin; SET random_page_cost = 1.1; SET shared_buffers = 1; SET nothing = 1;
    SET enable_sort = 'perhaps'; RESET enable_hashjoin; SHOW enable_hashjoin;
    SET search_path = information_schema, public;
    SELECT count(*) > 0 FROM tables; RESET search_path;
    SELECT pg_advisory_unlock_all(), current_schema(); BEGIN READ ONLY;
    SELECT upper(current_setting('transaction_read_only')); END""",
]


def said(connection, sql):
    try:
        result = connection.execute(sql, prepare=False).pgresult
    except psycopg.Error as error:
        return error.sqlstate
    columns = range(result.nfields)
    rows = [[result.get_value(row, c) for c in columns] for row in range(result.ntuples)]
    return result.command_status, [(result.fname(c), result.ftype(c)) for c in columns], rows


@pytest.mark.parametrize("dialogue", DIALOGUES, ids=range(len(DIALOGUES)))
def test_a_dialogue(db, oracle, dialogue):
    for sql in dialogue.split(";"):
        assert said(db, sql) == said(oracle, sql), sql


@pytest.mark.parametrize(
    "copy",
    [
        "shops (name, city) TO STDOUT",
        "sales (id, item, tags, note, sold) TO STDOUT (FORMAT binary)",
        "(SELECT id FROM sales WHERE false) TO STDOUT BINARY",
        "(SELECT item, E'a\\tb\\n|' AS x FROM sales ORDER BY id) TO STDOUT (DELIMITER '|', HEADER)",
        "sales (item, units, note) TO STDOUT CSV HEADER",
        "sales (id, item) TO STDOUT CSV QUOTE '''' ESCAPE '\\' NULL 'tea' FORCE QUOTE id",
        "(SELECT city, count(*) FROM shops GROUP BY 1 ORDER BY 1) TO STDOUT CSV FORCE QUOTE *",
        "shops TO STDOUT (QUOTE 'x')",
        "(SELECT name, name FROM shops ORDER BY id) TO STDOUT (FORMAT csv, FORCE_QUOTE (name))",
        "shops TO STDOUT (FORMAT csv, FORCE_QUOTE (nothing))",
        "shops TO STDOUT (FORMAT csv, FORCE_NULL (name))",
        "shops TO STDOUT (FORMAT csv, ESCAPE '')",
        "shops TO STDOUT (FORMAT binary, HEADER)",
        "shops TO STDOUT (HEADER match)",
        "shops TO STDOUT (FORMAT xml)",
        "shops TO STDOUT (DELIMITER 'ab')",
        "shops (nothing) TO STDOUT",
    ],
)
def test_copy_to(db, oracle, copy):
    def copied(connection):
        try:
            with connection.cursor().copy(f"COPY {copy}") as rows:
                return list(map(bytes, rows))
        except psycopg.Error as error:
            return error.sqlstate

    assert copied(db) == copied(oracle)


@pytest.mark.parametrize("form", ["text", "binary"])
def test_copy_into_a_temporary_table(db, twins, form):
    db.execute("CREATE TEMP TABLE wanted (k int)")
    with db.cursor().copy(f"COPY wanted FROM STDIN (FORMAT {form})") as copy:
        copy.set_types(["int4"])
        copy.write_row([2])
    assert db.execute("SELECT name FROM wanted JOIN shops ON id = k").fetchall() == [("Shop 2",)]
    with refused("22P02"), db.cursor().copy("COPY wanted FROM STDIN") as copy:
        copy.write("3\nx\n")
    assert db.execute("TABLE wanted").fetchall() == [(2,)]


def test_a_cursor_over_a_large_input_in_both_formats(db, ledger):
    db.execute("BEGIN READ ONLY")
    db.execute(
        "DECLARE c CURSOR WITH HOLD FOR SELECT id FROM ledger WHERE id > %s ORDER BY -id", [5]
    )
    assert db.execute("FETCH c", binary=True).fetchall() == [(6000,)]
    assert db.execute("SELECT sum(shop) FROM ledger").fetchall() == [(17998,)]
    db.execute("COMMIT")
    assert db.execute("FETCH c").fetchall() == [(5999,)]


def test_portals_take_turns(proxy):
    async def run():
        connection = await asyncpg.connect(proxy.url)
        async with connection.transaction():
            first = await connection.cursor("SELECT generate_series(1, 100000)")
            second = await connection.cursor("SELECT -generate_series(1, 100000)")
            heads = [(await each.fetchrow())[0] for each in (first, second, first, second)]
            last = (await first.fetch(100000))[-1][0]
        assert await connection.fetchval("SELECT $1::float4[]", [1.5]) == [1.5]
        await connection.close()
        return heads, last

    assert asyncio.run(run()) == ([1, -1, 2, -2], 100000)


def test_the_session_is_the_same_on_both_routes(db):
    calls = "pg_backend_pid(), version(), current_user, current_database(), now()"
    with db.transaction():
        alone = [db.execute(f"SELECT {call}").fetchone()[0] for call in calls.split(", ")]
        assert list(db.execute(f"SELECT {calls} FROM pg_class LIMIT 1").fetchone()) == alone
    assert alone[0] == db.info.backend_pid


def test_one_connection_ends_another_that_it_finds(proxy, db):
    with proxy.connect(application_name="doomed") as other:
        found = "FROM pg_stat_activity WHERE application_name = 'doomed'"
        assert db.execute(f"SELECT pid, state {found}").fetchall() == [
            (other.info.backend_pid, "idle")
        ]
        assert db.execute(f"SELECT pg_terminate_backend(pid) {found}").fetchall() == [(True,)]
        with pytest.raises(psycopg.OperationalError):
            other.execute("SELECT 1")


def test_a_timeout_reaches_the_companion(db):
    db.execute("CREATE TEMP TABLE kept AS SELECT 1")
    db.execute("SET statement_timeout = 200")
    with refused("57014"):
        db.execute("SELECT pg_sleep(60)")
    db.execute("RESET statement_timeout")
    assert db.execute("TABLE kept").fetchall() == [(1,)]


def test_a_table_that_is_not_committed_is_described_but_not_shown_to_others(proxy, db):
    with db.transaction(force_rollback=True), proxy.connect() as other:
        db.execute("CREATE TABLE unborn (id bigint PRIMARY KEY, v vector(2))")
        db.pgconn.prepare(b"p", b"SELECT avg(id) FROM unborn")
        assert db.pgconn.describe_prepared(b"p").ftype(0) == db.adapters.types["numeric"].oid
        assert other.execute("SELECT to_regclass('unborn')").fetchall() == [(None,)]
