"""Constant expressions, against PostgreSQL."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import psycopg
import pytest

from proxy import pgtypes as pg
from proxy.errors import NotNative, SqlError
from proxy.expressions.bindings import Bindings, ParameterTypes
from proxy.expressions.typed import plan_value
from sqlparse_ext import parse
from tests.support.outcomes import outcome

ZONE = "America/New_York"
STYLE = pg.Style(ZoneInfo(ZONE))
NOW = datetime(2024, 3, 10, 3, 0, tzinfo=UTC)

EXPRESSIONS = """
    1; 2147483648; -2147483648; 9223372036854775808; 1.50; 1e3; true; 'a'; NULL::int; NULL + 1
    7 / 2; -7 / 2; -7 % 2; 7 % -2; 1 / 0; 1::float8 / 0; 1 % 0; 2147483647 + 1; +1.5
    1::int2 + 1::int2; 32767::int2 + 1::int2; 1::int2 * 2::int8; -(-2147483648)::int4; '2' * 3
    1.10 * 2.0; 1e3 * 1.5; 1::float8 / 3.0
    0 * -1.5
    0.1 + 0.2; 0.1::float8 + 0.2; 0.1::float4 + 0.2::float4; 0.1::float4 * 3; 1e308::float8 * 10
    1e-300::float8 * 1e-300; 3e38::float4 * 2::float4; 'NaN'::numeric + 1; 'NaN'::float8 / 0
    1::float8 % 2; 1 + true; 1 + 'a'; 'a'::text + 1; 1.5::int; 'abc'::varchar(2); true::date
    'a' || 'b'; 'a' || 1; 1.5 || 'a'; 'a' || NULL; 1 || 2; 'a' || true; lower('AE' || 'b')
    upper('a')
    ARRAY[1, 2]; ARRAY[1, 2.5, NULL]; ARRAY['a']; ARRAY[]::int[]; ARRAY[]; ARRAY[1, true]
    ARRAY['1', 2.5]::int[]; ARRAY[1, 2.5]; ARRAY[1, 2.5]::int[]; '{1,2}'::int8[]
    date '2024-01-31' + 1; 1 + date '2024-01-31'; date '2024-03-01' - 1
    date '2024-01-31' + interval '1 month'; timestamp '2024-03-31 12:00' - interval '1 month 1 hour'
    timestamptz '2024-03-09 12:00' + interval '1 day'; timestamptz '2024-03-09 12:00' + '24 hours'
    timestamptz '2024-03-09 02:30' + interval '1 day'
    interval '1 day' + timestamptz '2024-11-02 01:30'
    timestamptz '2024-03-10 03:00Z'::date; date '2024-03-10'::timestamptz; date '2024-01-01' + 1.5
    interval '1 day' * 7; 1.5 * interval '1 month 1 day'; -interval '1 day'
    timestamptz 'never'; date '2024-01-01' + '1 day'; '1' + date '2024-01-01'
    date '2024-01-01' + NULL; date '2024-01-01' + '1'::int2; timestamp '2024-01-01' + '1 day'
"""
FOR_THE_COMPANION = """
    1.0 / 0; 1 / 3.0; 10 / 4.0; 1e10 / 3; 0.0001 / 7; 0 / 3.0; -2 / 3.0; 5.5 % 2; '1' / 3.0
    date '2024-03-01' - '2024-01-01'; timestamp '2024-01-01' - date '2024-03-09'
    timestamptz '2024-03-11' - timestamptz '2024-03-09'; timestamptz '2024-03-11' - '2024-03-09'
    interval '1 month' / 7; interval '1 day' - interval '1 hour'; interval '1 day' + '1 hour'
    interval '1 day' / 0; date_trunc('month', timestamptz '2024-03-15 12:00')
    date_trunc('week', date '2024-03-10'); date_trunc('hour', timestamptz '2024-11-03 05:30Z')
"""


def listed(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def plan(text, parameters=None, wanted=None):
    (statement,) = parse(f"SELECT {text}")
    return plan_value(
        statement.command.select.targets[0].expression, parameters or ParameterTypes(()), wanted
    )


def evaluate(value, *arguments):
    return value.evaluate(Bindings(arguments, STYLE, NOW))


@pytest.fixture(scope="module")
def oracle(postgres):
    with psycopg.connect(postgres, autocommit=True, options=f"-c timezone={ZONE}") as connection:
        yield connection


@pytest.mark.parametrize("text", listed(EXPRESSIONS))
def test_type_and_value_or_error_are_postgresqls(oracle, text):
    try:
        result = oracle.execute(f"SELECT {text}").pgresult
        expected = result.ftype(0), result.get_value(0, 0)
    except psycopg.Error as error:
        expected = error.sqlstate
    try:
        value = plan(text)
        computed = evaluate(value)
        actual = value.type.oid, None if computed is None else value.type.output(computed, STYLE)
    except SqlError as error:
        assert error.position is not None
        actual = error.sqlstate
    assert actual == expected


@pytest.mark.parametrize(
    ("text", "wanted", "types"),
    [
        ("$1", None, [pg.TEXT]),
        ("$2", pg.INT8, [pg.TEXT, pg.INT8]),
        ("$1::float8 + $2", None, [pg.FLOAT8, pg.FLOAT8]),
        ("now() - $1 * interval '1 day'", None, [pg.FLOAT8]),
        ("now() + $1", None, [pg.INTERVAL]),
        ("ARRAY[$1, $2]", pg.VECTOR, [pg.FLOAT4, pg.FLOAT4]),
    ],
)
def test_a_parameter_takes_the_type_that_its_use_wants(text, wanted, types):
    parameters = ParameterTypes(())
    plan(text, parameters, wanted)
    assert list(parameters.resolved().values()) == types


def test_a_declared_parameter_keeps_its_type():
    value = plan("$1 + 1", ParameterTypes([pg.INT8.oid]), pg.TEXT)
    assert (value.type, evaluate(value, 2), evaluate(value, None)) == (pg.INT8, 3, None)


@pytest.mark.parametrize(
    ("text", "is_constant"),
    [
        ("1 + 2", True),
        ("timestamptz '2024-01-01 00:00Z'", True),
        ("timestamptz '2024-01-01 00:00'", False),
        ("now()", False),
    ],
)
def test_only_what_needs_no_session_is_constant(text, is_constant):
    assert plan(text).is_constant == is_constant


def test_today_is_the_day_in_the_sessions_zone():
    assert evaluate(plan("current_date::text")) == "2024-03-09"


def test_a_bare_list_is_a_vector_unless_an_array_is_wanted():
    assert plan("[1, 2]").type is pg.VECTOR
    assert evaluate(plan("[1, 2]", wanted=pg.array_of(pg.FLOAT8))) == [1.0, 2.0]


@pytest.mark.parametrize("text", ["a", "(SELECT 1)", "random()", "ARRAY[ARRAY[1]]", "2 ^ 3"])
def test_the_rest_is_not_native(text):
    with pytest.raises(NotNative):
        plan(text)


def test_other_arithmetic_is_the_companions(db, oracle):
    db.execute(f"SET TimeZone = '{ZONE}'")
    for text in listed(FOR_THE_COMPANION):
        with pytest.raises(NotNative):
            plan(text)
        assert outcome(db, f"SELECT {text}") == outcome(oracle, f"SELECT {text}"), text
