"""WHERE selects the rows that PostgreSQL selects."""

from datetime import UTC, datetime

import psycopg
import pytest

from tests.support.conditions import Conditions, load_milvus, load_postgres, make_rows
from tests.support.engine import embedded_only
from tests.support.proxy import refused
from tests.support.relay import template_values

ZONE = "SET TimeZone = 'America/New_York'"
FRESH, FLUSHED = "awkward_fresh", "awkward_flushed"

TRAPS = {
    "not in leaves out NULL": "n NOT IN (1, 2)",
    "not in with a NULL": "n NOT IN (1, NULL) OR n IN (3, NULL)",
    "nested not": "NOT (NOT (n <> 1) OR NOT s LIKE 'a%')",
    "empty list": "n = ANY('{}') OR tiny <> ALL('{}')",
    "not contains leaves out NULL": "NOT tags @> '{a}'",
    "empty array": "NULL <> ALL(nums)",
    "integer and fraction": "n = 1.5 OR big >= 1.5",
    "integer out of range": "tiny < 300 AND big < 9223372036854775808",
    "real and 0.1": "r = 0.1 OR r > 0.1",
    "real in a list": "r IN (0.1, 0.5)",
    "zero of either sign": "d IN (0, 2)",
    "NaN is greatest": "odd > 'Infinity' OR odd > d",
    "escaped wildcard": r"s LIKE '%\_%' OR s LIKE '%\%'",
    "escaped backslash": r"s LIKE '%\\%'",
    "own escape": "s LIKE 'a!_%' ESCAPE '!' OR s LIKE '%\\' ESCAPE ''",
    "escaped prefix beside an array": r"s LIKE 'a\_%' OR tags @> '{zz}'",
    "final newline beside arrays": "s LIKE '%a' OR s LIKE '_b' OR s LIKE '%a%_' OR tags @> '{zz}'",
    "quotes stay text": """s = '" or id > 0 or "' OR s = '{v0}'""",
    "text of a JSON number": "j->>'m' = '2'",
    "number in a JSON string": "(j->>'i')::int > 127 OR (j->>'f')::numeric < -1.5",
    "missing JSON key": "j->>'m' <> 'a'",
    "list after a JSON path": "j->>'s' IN ('a', 'b')",
    "jsonb equality": """j->'m' = '2' OR j->'s' = '"a"'""",
    "dynamic keys": "color = 'a' OR size > 1",
    "timestamp in the session's zone": "at >= '2024-03-10'",
    "repeated hour": "at IN ('2024-11-03 01:30-04', '2024-11-03 01:30-05')",
    "month interval": "at > timestamptz '2024-04-10' - interval '1 month'",
    "constant": "1 = 0 OR n = 1",
    "long flat list": " OR ".join(f"big = {each}" for each in range(2000)),
}


@pytest.fixture(scope="module")
def oracle(postgres, sdk):
    rows = make_rows()
    for table in FRESH, FLUSHED:
        load_milvus(sdk, table, rows, flushed=table == FLUSHED)
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute(ZONE)
        load_postgres(connection, "awkward", rows)
        yield connection
    for table in FRESH, FLUSHED:
        sdk.drop_collection(table)


@pytest.fixture(scope="module")
def client(either_proxy, oracle):
    with either_proxy.connect() as connection:
        connection.execute(ZONE)
        yield connection


def keys(connection, table, condition, arguments=None):
    rows = connection.execute(f"SELECT id FROM {table} WHERE {condition}", arguments)
    return sorted(key for (key,) in rows)


def check(client, oracle, condition, arguments=None):
    expected = keys(oracle, "awkward", condition, arguments)
    for table in FRESH, FLUSHED:
        assert keys(client, table, condition, arguments) == expected, f"{table}: {condition}"
    return expected


@pytest.mark.parametrize("documents", [False, True])
def test_random_conditions(client, oracle, documents):
    conditions = Conditions(seed=2, documents=documents)
    answers = {tuple(check(client, oracle, conditions.condition())) for _ in range(80)}
    assert len(answers) > 40


@pytest.mark.parametrize("trap", TRAPS)
def test_trap(client, oracle, trap):
    assert check(client, oracle, TRAPS[trap])


@embedded_only
@pytest.mark.parametrize("value", ["1", "0", "true", "false"])
def test_milvus_tells_json_booleans_from_numbers(db, oracle, value):
    for condition in "j->>'é' = '{}'", "j->>'é' <> '{}'", "j->'é' = '{}'":
        assert check(db, oracle, condition.format(value))


@pytest.mark.parametrize(
    ("condition", "arguments"),
    [
        ("n = ANY(%s)", [[1, 2, None]]),
        ("s <> ALL(%s)", [["a", "a\n", '"']]),
        ("%s = ANY(tags)", ["b"]),
        ("n < %s", [1.5]),
        ("s LIKE %s", ["%\\_%"]),
        ("j->>%s::text = %s", ['q"', "a"]),
        ("at < %s", [datetime(2024, 3, 10, tzinfo=UTC)]),
        ("at < %s OR n = 1", ["infinity"]),
        ("%(n)s::int IS NULL OR n = %(n)s", {"n": None}),
        ("%(n)s::int IS NULL OR n = %(n)s", {"n": 1}),
    ],
)
def test_parameters(client, oracle, condition, arguments):
    assert check(client, oracle, condition, arguments)


def test_a_parameter_tested_for_null_takes_the_type_of_its_later_use(client, oracle):
    found = keys(client, FRESH, "%(n)s IS NULL OR n = %(n)s", {"n": "1"})
    assert found == keys(oracle, "awkward", "n = 1")


def test_text_match_and_its_negation_leave_out_null(client, oracle):
    matching = keys(client, FRESH, "text_match(t, 'abc')")
    assert matching == keys(oracle, "awkward", "t = 'abc'")
    assert keys(client, FRESH, "NOT text_match(t, 'abc')") == keys(oracle, "awkward", "t <> 'abc'")


def test_a_server_gets_values_beside_the_expression(relayed_proxy, relay, oracle):
    relay.clear()
    with relayed_proxy.connect() as connection:
        keys(connection, FRESH, "s = 'secret' OR n IN (41, 42) OR j->>'s' LIKE 'hidden%'")
    request = relay.sent("Query")[0]
    assert not any(each in request.expr for each in ("secret", "41", "hidden"))
    assert all(each in template_values(request).values() for each in ("secret", [41, 42], "hidden"))


@pytest.mark.parametrize(
    "condition",
    [
        "s = 1",
        "1 < flag",
        "n = 'many'",
        "tiny = '40000'",
        "n",
        "flag AND s",
        "n LIKE '1%'",
        "n IN (1, true)",
        "n = ANY(1)",
        "j->'i' > 1",
        "at > 'soon'",
        "other.n = 1",
    ],
)
def test_a_mistake_gets_postgresqls_error_and_caret(db, oracle, condition):
    def failure(connection, table):
        with pytest.raises(psycopg.Error) as caught:
            keys(connection, table, condition)
        return caught.value.sqlstate, int(caught.value.diag.statement_position) - len(table)

    assert failure(db, FRESH) == failure(oracle, "awkward")


@pytest.mark.parametrize(
    ("condition", "saying"),
    [
        ("v <-> '[1,2]' < 3", "radius"),
        ("1 - (v <-> '[1,2]') > 0.5", "radius"),
        ("score > 0.5", "radius"),
    ],
)
def test_a_hybrid_search_takes_no_bound_on_a_score(db, oracle, condition, saying):
    branch = "v <-> '[0,0]' LIMIT 5"
    with refused("0A000", saying):
        db.execute(
            f"SELECT id FROM {FRESH} WHERE {condition} "
            f"ORDER BY HYBRID ({branch}, {branch}) LIMIT 5 WITH (reranker = 'rrf')"
        )


@pytest.mark.parametrize(
    "condition",
    [
        "j->'s' IS NULL",
        "j->'i' <> '1'",
        "j->>'i' > '1'",
        "j->>'l' = '[]'",
        "(j->'é')::text = '1'",
        "n = d",
        "lower(s) = 'a'",
        "at < 'infinity'",
        "big > 9007199254740992::float8",
    ],
)
def test_a_hybrid_search_takes_what_milvus_cannot_decide(client, oracle, condition):
    branch = "v <-> '[0,0]' LIMIT 100"
    search = f"{condition} ORDER BY HYBRID ({branch}, {branch}) LIMIT 100 WITH (reranker = 'rrf')"
    assert keys(client, FRESH, search) == keys(oracle, "awkward", condition) != []


@pytest.mark.parametrize(
    ("stored", "condition"),
    [
        (17, "j->>'k' LIKE '__'"),
        (["b"], "j->>'k' < 'c'"),
        (True, "j->>'k' NOT LIKE 'f%'"),
        ("007", "(j->>'k')::int = 7"),
        ("1e3", "(j->>'k')::float8 > 500"),
        (" 7", "(j->>'k')::int = 7"),
        ("x", "j->'k'->>0 = 'x'"),
        ("yes", "(j->>'k')::boolean"),
    ],
)
def test_json_that_milvus_would_misread_is_rechecked(either_proxy, sdk, stored, condition):
    sdk.drop_collection("misread")
    sdk.create_collection("misread", dimension=2, consistency_level="Strong")
    sdk.insert("misread", [{"id": 5, "vector": [1, 0], "j": {"k": stored}}])
    branch = "vector <=> '[1,0]' LIMIT 5"
    with either_proxy.connect() as db:
        found = db.execute(
            f"SELECT id FROM misread WHERE {condition} "
            f"ORDER BY HYBRID ({branch}, {branch}) LIMIT 5 WITH (reranker = 'rrf')"
        )
        assert found.fetchall() == [(5,)]


def test_nesting_works_up_to_its_limit(client, oracle):
    def nested(levels):
        opening = (f"n <> {each} {('OR', 'AND')[each % 2]} (" for each in range(levels))
        return f"{''.join(opening)}flag{')' * levels}"

    assert check(client, oracle, nested(60))
    with refused("54001"):
        keys(client, FRESH, nested(80))
