"""A transaction has one current time, on both routes."""

import psycopg
import pytest

from tests.support.outcomes import outcome, rows

TIMES = """
    now(); current_timestamp; transaction_timestamp(); current_timestamp(6); current_timestamp (2)
    current_date; localtimestamp; localtimestamp(0); localtime; localtime(3); current_time
    current_time(1); 'now'::timestamptz; timestamp ' Now '; 'now'::date; 'now'::time; 'now'::timetz
    'today'::timestamptz; 'tomorrow 10:30'::timestamp; 'yesterday'::date
    ('{now}'::timestamptz[])[1]; lower('[now,)'::tstzrange); greatest(now() - interval '1 s', 'now')
"""
EXPRESSIONS = [each.strip() for line in TIMES.strip().splitlines() for each in line.split(";")]


def test_every_spelling_gives_the_start_of_the_transaction(db, postgres):
    def described(connection, sql):
        result = connection.execute(sql).pgresult
        return result.fname(0), result.ftype(0), result.fmod(0)

    with psycopg.connect(postgres) as oracle, db.transaction():
        for each in db, oracle:
            each.execute("SET LOCAL TimeZone = 'Pacific/Chatham'")
        [(start,)] = rows(db, "SELECT now()::text")
        for expression in EXPRESSIONS:
            # What PostgreSQL's own answer is to its own now(), ours must be to ours.
            [(kind,)] = rows(oracle, f"SELECT pg_typeof({expression})::text")
            modifier = described(oracle, f"SELECT {expression}")[2]
            exact = f"'{start}'::timestamptz::{kind}"
            if modifier >= 0:
                exact += f"::{kind.replace(' ', f'({modifier}) ', 1)}"
            if "day" in expression or "tomorrow" in expression:
                [(shift,)] = rows(oracle, f"SELECT ({expression}::timestamp - current_date)::text")
                exact = f"('{start}'::date + interval '{shift}')::{kind}"
            for rest in "", "FROM generate_series(1, 1)":
                sql = f"SELECT {expression} {rest}"
                assert rows(db, sql) == rows(oracle, f"SELECT {exact}"), sql
                assert described(db, sql) == described(oracle, sql), sql


@pytest.mark.parametrize("rest", ["", "FROM generate_series(1, 1)"])
def test_now_is_a_time_only_where_a_time_is_read(db, rest):
    with db.transaction():
        [(start,)] = rows(db, "SELECT now()")
        sql = f"SELECT 'now', %s::timestamptz, %s, 'today' || 'now', 'now'::timestamptz {rest}"
        assert rows(db, sql, ["now", "now"]) == [("now", start, "now", "todaynow", start)]


def test_age_counts_from_the_transactions_day(db, postgres):
    sql = "SELECT age(current_date - 3), age(localtimestamp::date::timestamp), age(now(), now())"
    with psycopg.connect(postgres) as oracle:
        assert outcome(db, sql) == outcome(oracle, sql)


def test_a_statement_has_the_time_of_its_arrival(db):
    db.execute("")  # as a pool checks a connection
    assert rows(db, "SELECT statement_timestamp() = now()") == [(True,)]
    with db.transaction():
        [(before,)] = rows(db, "SELECT clock_timestamp()")
        cursor = db.execute("SELECT statement_timestamp(); SELECT statement_timestamp()")
        first, _, second = cursor.fetchone(), cursor.nextset(), cursor.fetchone()
        assert first == second
        assert rows(db, "SELECT now()")[0][0] < before < first[0]


def test_the_defaults_of_a_temporary_table_read_the_sessions_clock(db):
    calls = [*(each for each in EXPRESSIONS if "'" not in each), "statement_timestamp()"]
    columns = ", ".join(f"c{n} text DEFAULT {call}" for n, call in enumerate(calls))
    expected = ", ".join(f"{call}::text" for call in calls)
    insert = f"INSERT INTO stamped DEFAULT VALUES RETURNING stamped::text, ({expected})::text"
    db.execute(f"CREATE TEMP TABLE stamped ({columns})")
    answers = rows(db, insert)
    with db.transaction():
        with db.transaction(force_rollback=True):
            answers += rows(db, insert)
        answers += rows(db, insert) + rows(db, insert)
        with db.cursor().copy("COPY stamped (c1) FROM STDIN") as copy:
            copy.write_row(["copied"])
        assert rows(db, "SELECT c0 = now()::text FROM stamped WHERE c1 = 'copied'") == [(True,)]
    assert [stored for stored, _ in answers] == [asked for _, asked in answers]
