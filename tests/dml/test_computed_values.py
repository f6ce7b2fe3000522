"""The values that statements compute are PostgreSQL's, whoever computes them."""

import psycopg
import pytest

from tests.support.outcomes import copy_in, outcome, rows
from tests.support.proxy import refused, start_proxy

TABLE = "CREATE TABLE {t} (id int PRIMARY KEY, s varchar(40), n int, at timestamptz)"
WORDS = ["müller", "MÜLLER", "Straße", "İstanbul", "ΟΔΟΣ", "ǅ ᾳ ŉ ﬁ", "plain Text", None]
SPELLINGS = [
    *("January 8, 1999 4:05 PM", "1999.008", "J2451187", "Fri Jan 8 04:05:06 1999 PST", "990108"),
    *("2024-06-01 12:00 NZST", "2024-06-01 allballs", "2024-06-01 12:00:00+01", "epoch"),
    *("nonsense", "2024-02-30", "now and then"),
]


@pytest.fixture
def agree(db, oracle, name):
    """Runs a statement here and in PostgreSQL, and compares what it gives and what it leaves."""

    def check(statement, parameters=None, data=None):
        sql, everything = statement.replace("{t}", name), f"SELECT * FROM {name}"
        result = outcome(db, sql, parameters, data)
        assert result == outcome(oracle, sql, parameters, data), (sql, parameters)
        assert outcome(db, everything) == outcome(oracle, everything), (sql, parameters)
        return result

    check(TABLE)
    return check


def test_case_is_changed_as_in_postgresql(agree):
    for number, word in enumerate(WORDS):
        agree("INSERT INTO {t} (id, s) VALUES (%s, %s)", [number, word])
        agree("SELECT lower(%s), upper(%s), lower(upper(%s))", [word] * 3)
    assert agree("SELECT id FROM {t} WHERE s = lower('MÜLLER')")[2] == ["(0,)"]
    agree("SELECT id, lower(s), upper(s), initcap(s) FROM {t}")
    agree("SELECT sum(id) FROM {t} WHERE lower('É') = 'é' AND upper(%s) <> 'É'", ["ü"])
    agree("SELECT id FROM {t} WHERE s = upper(%s)", ["müller"])
    agree("INSERT INTO {t} (id, s) VALUES (20, upper('é') || lower('É'))")
    agree("UPDATE {t} SET s = upper(s) WHERE id > 1 RETURNING s")
    agree("UPDATE {t} SET s = lower(s)")
    assert agree("DELETE FROM {t} WHERE s <> lower('MÜLLER')")[0] == "DELETE 6"


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_write_takes_every_spelling_of_a_time(agree, spelling):
    agree("SET TimeZone = 'Asia/Kolkata'")
    agree(f"INSERT INTO {{t}} (id, at) VALUES (1, '{spelling}'), (2, '{spelling}'::date)")
    agree("INSERT INTO {t} (id, at, s) VALUES (3, %s, %s)", [spelling] * 2)
    agree(f"INSERT INTO {{t}} (id, at) SELECT 4, '{spelling}'")
    agree("COPY {t} (id, at) FROM STDIN", data=f"5\t2020-01-01\n6\t{spelling}\n")
    agree("INSERT INTO {t} (id, s) VALUES (7, %s)", [spelling])
    agree("UPDATE {t} SET at = s::timestamptz + interval '1 day' WHERE id = 7")
    agree("DELETE FROM {t} WHERE at > %s", [spelling])
    agree(f"UPDATE {{t}} SET at = '{spelling}' WHERE id = 99")
    agree(f"UPDATE {{t}} SET at = '{spelling}'")


def test_a_time_that_milvus_cannot_hold_is_refused(db, name):
    db.execute(TABLE.format(t=name))
    for time in "infinity", "0044-03-15 BC":
        with refused("22008"):
            db.execute(f"INSERT INTO {name} (id, at) VALUES (1, '{time}')")
    with pytest.raises(psycopg.errors.InvalidDatetimeFormat, match="line 2, column at"):
        copy_in(db, f"COPY {name} (id, at) FROM STDIN", "1\tJ2451187\n2\tnonsense\n")


def test_now_in_a_write_is_the_start_of_the_transaction(db, name):
    db.execute(TABLE.format(t=name))
    with db.transaction():
        db.execute(f"INSERT INTO {name} (id, at) VALUES (1, 'now'), (2, %s), (3, NULL)", [" NOW "])
        db.execute(f"UPDATE {name} SET at = 'now' WHERE id = 3")
        db.execute(f"INSERT INTO {name} (id, at) SELECT 4, 'now'")
        copy_in(db, f"COPY {name} (id, at) FROM STDIN", "5\tnow\n")
        assert rows(db, f"SELECT at FROM {name}") == rows(db, "SELECT now()") * 5


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("opening", ["SELECT 1", "BEGIN"])
def test_a_statement_does_not_see_its_own_changes(db, oracle, name, size, opening):
    total = f"(SELECT (count(*), sum(x.n))::text FROM {name} x)"
    statements = [
        TABLE.format(t=name),
        opening,
        f"INSERT INTO {name} (id, n) SELECT g, g FROM generate_series(1, {size}) g "
        f"RETURNING {total}",
        f"INSERT INTO {name} (id, s) SELECT -id, {total} FROM {name} RETURNING s, {total}",
        f"UPDATE {name} SET n = 1, s = {total} RETURNING s, {total}",
        f"UPDATE {name} SET s = 'b' WHERE id = 2 RETURNING (SELECT s FROM {name} x WHERE x.id = 2)",
        f"INSERT INTO {name} (id, n) SELECT g, 5 FROM generate_series({size}, 0, -1) g ON CONFLICT "
        f"(id) DO UPDATE SET n = 2, s = {total} WHERE EXISTS (SELECT FROM {name} WHERE n = 1) "
        f"RETURNING id, s, {total}",
        f"DELETE FROM {name} WHERE id < 2 RETURNING {total}",
        f"SELECT {total}",
        "COMMIT",
    ]
    for sql in statements:
        assert outcome(db, sql) == outcome(oracle, sql), sql


def test_a_write_can_search_what_the_same_query_string_has_written(db, t):
    nearest = f"SELECT s, v FROM {t} ORDER BY v <=> '[0,1]' LIMIT 1"
    db.execute(f"INSERT INTO {t} (s, v) VALUES ('a', '[1,1]'); INSERT INTO {t} (s, v) {nearest}")
    assert rows(db, f"SELECT id, s FROM {t}") == [(1, "a"), (2, "a")]
    db.execute(
        f"INSERT INTO {t} (s, v) VALUES ('b', '[0,1]');"
        f"UPDATE {t} SET s = (SELECT s FROM ({nearest}) x) WHERE id = 3 OR id = 1"
    )
    assert rows(db, f"SELECT id, s FROM {t}") == [(1, "b"), (2, "a"), (3, "b")]


def test_a_hybrid_search_takes_constants_that_the_companion_computes(db, name):
    db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, s text, v vector(2))")
    db.execute(f"INSERT INTO {name} VALUES (1, 'é', '[1,0]'), (2, 'É', '[1,1]'), (3, 'é', '[0,1]')")
    branches = "v <=> '[1,0]' LIMIT 5, v <=> '[0,1]' LIMIT 5"
    search = f"SELECT id FROM {name} WHERE {{}} ORDER BY HYBRID ({branches}) LIMIT 5"
    search += " WITH (reranker = 'rrf')"
    assert rows(db, search.format("s = lower(%s)"), ["É"]) == [(1,), (3,)]
    nearest = f"SELECT id FROM {name} WHERE lower('É') = %s ORDER BY v <#> '[1,2]' LIMIT 9"
    assert [len(rows(db, nearest, [each])) for each in ("é", "É", None)] == [3, 0, 0]
    assert rows(db, search.format("id > 10 / 4.0")) == [(3,)]


def test_a_key_may_conflict_again_until_its_row_is_changed(agree):
    agree("INSERT INTO {t} (id, n) VALUES (1, 5)")
    for values in "(1, 1), (1, 2)", "(1, 1), (2, 0), (1, 6)", "(1, 7), (1, 0)", "(3, 0), (3, 0)":
        agree(
            f"INSERT INTO {{t}} AS x (id, n) VALUES {values} ON CONFLICT (id) "
            "DO UPDATE SET n = excluded.n WHERE excluded.n > x.n RETURNING id, n"
        )


def test_returning_can_search_the_table_as_it_was(db, t):
    db.execute(f"INSERT INTO {t} (s, v) VALUES ('old', '[1,0]')")
    nearest = f"(SELECT s FROM {t} ORDER BY v <=> '[0,1]' LIMIT 1)"
    insert = f"INSERT INTO {t} (s, v) VALUES ('new', '[0,1]') RETURNING {nearest}"
    assert rows(db, insert) == [("old",)]


@pytest.mark.parametrize("binary", [False, True])
def test_results_have_postgresqls_types_and_modifiers(db, oracle, name, binary):
    values = """'abc'::varchar(2), 'abc'::varchar(2)::varchar, 'a'::char, 1.25::numeric(4, 1),
        1.5::numeric(4, 1) + 1, '{abc}'::varchar(2)[], ARRAY['abc']::varchar(2)[], '101'::bit(3),
        ARRAY['a'::varchar(2), 'b'::varchar(2)], ARRAY['a'::varchar(2), 'b'::varchar(3)],
        ARRAY['a'::varchar(2), 'b'], ARRAY[1.25, 2]::numeric(3, 1)[], NULL::varchar(3), B'10',
        '2024-01-01 00:00:00.678'::timestamp(1), '1.55 s'::interval(1), 'a'::varchar(2) || 'b'"""
    foreign = "s::varchar(3), '12:00'::time(2), 'infinity'::date, '{{1},{2}}'::int[], point(1, n)"
    statements = [
        TABLE.format(t=name),
        f"SELECT {values}",
        f"INSERT INTO {name} VALUES (1, 'a', 2) RETURNING *, {values}, {foreign}",
        f"SELECT s, {values} FROM {name}",
    ]
    for sql in statements:
        results = [each.execute(sql, binary=binary).pgresult for each in (db, oracle)]
        ours, theirs = (
            [(r.fname(n), r.ftype(n), r.fmod(n), r.get_value(0, n)) for n in range(r.nfields)]
            for r in results
        )
        assert ours == theirs, sql


def test_common_values_need_no_companion(milvus_uri, tmp_path, name):
    with start_proxy(milvus_uri, companion_programs=tmp_path) as bare, bare.connect() as db:
        db.execute(TABLE.format(t=name))
        db.execute(f"INSERT INTO {name} VALUES (-1, lower(%s), '7'::int / 2, 'today')", ["ABC"])
        update = f"""UPDATE {name} SET n = n + 1, s = upper(s), at = 'now'
            WHERE at > now() - %s * interval '7 days' AND s LIKE '%%' || %s || '%%'
            RETURNING s, n"""
        assert rows(db, update, [1, "b"]) == [("ABC", 4)]
        with refused("0A000", "companion"):
            db.execute(f"DELETE FROM {name} WHERE s <> lower('É')")
        with refused("22007"):
            db.execute(f"UPDATE {name} SET at = %s", ["nonsense"])


def test_a_bad_parameter_fails_even_if_no_row_needs_it(agree):
    agree("UPDATE {t} SET n = 1 RETURNING n IN (%s, 2)", ["many"])
    agree("UPDATE {t} SET n = greatest(n, %s)", ["many"])
    agree("UPDATE {t} SET s = greatest(at, %s)", ["infinity"])
