"""A few rounds of the differential test, and proof that its judge can say no."""

import pytest

from tests.differential.rounds import connect, play
from tests.differential.statements import ORACLE, OURS, Node
from tests.support.proxy import start_proxy


@pytest.fixture(scope="module")
def twins(tmp_path_factory, postgres):
    folder = tmp_path_factory.mktemp("differential")
    with start_proxy(folder / "data") as proxy, connect(proxy, postgres) as connected:
        yield connected


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_round_has_no_difference(twins, seed):
    twins.counts.clear()
    differences = [each.report for each in play(twins, seed)]
    assert not differences, "\n\n".join(differences)
    assert twins.counts["with rows"] > 150


@pytest.mark.parametrize(
    "condition",
    [
        "1 NOT IN (7.5, 2, '19.90')",
        "'2' IN (1, 2.0)",
        "(1 IN (2, NULL)) IS NULL",
        "id IN ('2.0', 3.5, id + 1)",
        "id NOT IN ('2.0', 3.5, id)",
        "0.1::real IN (0.1, 0.2)",
    ],
)
def test_the_values_of_a_list_take_a_common_type(twins, condition):
    assert not list(play(twins, seed=1, count=0))
    query = f"SELECT id FROM items WHERE {condition}"
    ours, theirs = (twins.run(side, query) for side in (OURS, ORACLE))
    assert (ours.error, theirs.error, sorted(ours.rows)) == (None, None, sorted(theirs.rows))


@pytest.mark.parametrize("test", ["= ANY (NULL)", "NOT IN (1, NULL)", "= ANY ('{}')"])
@pytest.mark.parametrize("form", ["{}", "NOT ({})", "({}) IS NULL"])
@pytest.mark.parametrize("key", ["a", "i"])
def test_a_cast_fails_even_where_the_list_decides(twins, key, form, test):
    assert not list(play(twins, seed=1, count=0))
    query = "SELECT id FROM items WHERE " + form.format(f"(m->>'{key}')::int {test}")
    ours, theirs = (twins.run(side, query) for side in (OURS, ORACLE))
    assert (ours.error, sorted(ours.rows)) == (theirs.error, sorted(theirs.rows))
    assert (theirs.error == "22P02") == (key == "a")


def test_a_dynamic_key_is_not_blamed_for_another_mistake(twins):
    assert not list(play(twins, seed=1, count=0))
    query = "SELECT id FROM items WHERE size < abs(n) AND (NULL / NULL) IS NULL"
    assert twins.run(OURS, query).error == "42725"


FAILS_FOR_3 = "1 / (id - 3) < 9"


@pytest.mark.parametrize(
    ("rule", "form", "ours", "theirs", "is_right"),
    [
        ("unsorted", "SELECT id FROM items WHERE @it", "id < 3", "id <= 3", False),
        ("unsorted", "SELECT @it AS x", "'a'::varchar(2)", "'a'::varchar(3)", False),
        ("unsorted", "SELECT id FROM items ORDER BY @it", "id", "-id", True),
        ("sorted", "SELECT id FROM items ORDER BY @it", "id", "-id", False),
        ("write", "DELETE FROM items WHERE @it", "id = 1", "id = 2", False),
        ("unsorted", "SELECT id FROM items WHERE @it", FAILS_FOR_3, "true", False),
        ("unsorted", "SELECT id FROM items WHERE @it", "id <> 3", FAILS_FOR_3, False),
        ("unsorted", "SELECT id FROM items WHERE @it OR id = 3", "true", FAILS_FOR_3, True),
        ("unsorted", "SELECT id FROM items WHERE id = 3 OR @it", FAILS_FOR_3, FAILS_FOR_3, True),
        ("unsorted", "SELECT @it FROM items WHERE id > 3", "1 / (id - 4) < 9", FAILS_FOR_3, False),
    ],
)
def test_the_judge_accepts_only_what_postgresql_allows(twins, rule, form, ours, theirs, is_right):
    assert not list(play(twins, seed=1, count=0))
    part = Node("test", (ours, theirs))
    if "WHERE @it" in form or "OR @it" in form:
        part = Node("cond", ("@it", "@it"), {"it": part})
    assert (twins.compare(Node(rule, (form, form), {"it": part})) is None) == is_right
