"""How much Milvus is asked for, as the relay sees it."""

import pytest

from tests.support.relay import pairs, template_values

SEARCH = "SELECT id FROM shops ORDER BY v <=> '[1, 3]' LIMIT 10"


@pytest.fixture
def ask(relayed_proxy, relay, ledger, twins):
    """Gives a query's rows, and what it has asked of the large table."""

    def run(sql):
        relay.clear()
        rows = db.execute(sql).fetchall()
        asked = [each for each in relay.sent("Query") if each.collection_name == "ledger"]
        return rows, asked

    with relayed_proxy.connect() as db:
        db.execute("SELECT count(*) FROM pg_class")
        db.execute("CREATE TEMP TABLE picks AS SELECT generate_series(11, 20) AS id")
        yield run


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id + 1 FROM ledger LIMIT 200",
        'SELECT "_".id FROM (SELECT * FROM (SELECT * FROM ledger) a) "_" WHERE shop > 1 LIMIT 200',
    ],
)
def test_a_preview_reads_only_its_rows(ask, sql):
    rows, [request] = ask(sql)
    assert len(rows) == int(pairs(request.query_params)["limit"]) == 200
    assert list(request.output_fields) == ["id"]


@pytest.mark.parametrize(
    "tail",
    [
        "JOIN (VALUES ('a', 7), ('b', 9)) AS v (name, k) ON v.k = id",
        "JOIN (VALUES (7), (9)) AS v (id) USING (id)",
        "WHERE id IN (VALUES (7), (9))",
    ],
)
def test_listed_keys_are_looked_up(ask, tail):
    rows, [request, *_] = ask(f"SELECT shop FROM ledger {tail} ORDER BY 1")
    assert rows == [(0,), (2,)]
    assert list(template_values(request).values()) == [[7, 9]]


def test_a_view_is_read_as_its_subquery_would_be(ask, relayed_proxy):
    with relayed_proxy.connect() as db:
        db.execute("CREATE VIEW entries AS SELECT * FROM ledger WHERE shop > 1")
        try:
            rows, [request] = ask("SELECT id FROM entries WHERE shop < 3 LIMIT 200")
        finally:
            db.execute("DROP VIEW entries")
    assert len(rows) == int(pairs(request.query_params)["limit"]) == 200
    assert list(request.output_fields) == ["id"]


@pytest.mark.parametrize("tail", ["LIMIT 0", "WHERE 1 = 0"])
def test_a_probe_for_columns_reads_nothing(ask, tail):
    assert ask(f"SELECT * FROM (SELECT shop, count(*) FROM ledger GROUP BY 1) s {tail}") == ([], [])


def test_milvus_counts(ask):
    rows, [request] = ask("SELECT count(1) FROM (SELECT * FROM ledger) s WHERE shop = 0")
    assert (rows, list(request.output_fields)) == ([(857,)], ["count(*)"])


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT l.shop FROM ledger l JOIN ({SEARCH}) hits ON l.id = hits.id",
        f"WITH hits AS ({SEARCH}) SELECT shop FROM hits LEFT JOIN ledger USING (id)",
        f"SELECT shop FROM ledger WHERE id IN ({SEARCH})",
        f"SELECT (SELECT shop FROM ledger l WHERE l.id = hits.id) FROM ({SEARCH}) hits",
        f"SELECT shop FROM ledger JOIN ({SEARCH}) hits USING (id) WHERE shop >= 0",
        "SELECT l.shop FROM ledger l, shops h WHERE h.id = l.id AND h.id > 2",
        f"SELECT shop FROM ledger l WHERE EXISTS (SELECT FROM ({SEARCH}) h WHERE h.id = l.id)",
        f"SELECT shop FROM ledger WHERE id = ANY ({SEARCH})",
        f"SELECT shop FROM ledger JOIN ({SEARCH}) h (k) ON k = id",
        f"WITH h (k) AS ({SEARCH}) SELECT shop FROM ledger WHERE id IN (SELECT k FROM h)",
        "SELECT shop FROM ledger JOIN picks USING (id)",
        "SELECT shop FROM ledger WHERE id IN (SELECT id FROM picks)",
        "SELECT shop FROM ledger l WHERE EXISTS (SELECT FROM picks WHERE id = l.id)",
    ],
)
def test_a_join_by_key_reads_only_those_keys(ask, sql):
    rows, requests = ask(sql)
    [keys] = {
        tuple(max(template_values(each).values(), key=lambda value: len(str(value))))
        for each in requests
    }
    assert sorted(rows) == sorted((key % 7,) for key in keys)
    assert len(keys) == 10


@pytest.mark.parametrize(("listed", "is_read"), [("id + 1", False), ("1 - (v <=> '[1, 3]')", True)])
def test_a_search_reads_its_vectors_only_to_give_the_distance(ask, relay, listed, is_read):
    ask(f"SELECT {listed} FROM ledger ORDER BY v <=> '[1, 3]' LIMIT 3")
    [search] = relay.sent("Search")
    assert ("v" in search.output_fields) == is_read


def test_a_catalog_query_asks_milvus_nothing_while_the_mirrors_are_fresh(ask, relay):
    def calls(number):
        ask(f"SELECT {number} FROM pg_class, information_schema.tables LIMIT 1")
        return len(relay.requests)

    assert 0 in map(calls, range(200))


@pytest.mark.parametrize(
    "source", ["(SELECT id, shop FROM ledger) s", "(SELECT id, shop AS b FROM ledger) s (a)"]
)
def test_a_select_list_that_nothing_reads_is_counted(ask, source):
    rows, [request] = ask(f"SELECT count(*) FROM {source}")
    assert (rows, list(request.output_fields)) == ([(6000,)], ["count(*)"])


def test_an_aggregate_of_a_subquery_s_own_leaves_the_limit_to_milvus(ask):
    inner = "SELECT count(h.id + l.id), max(name) FROM shops h"
    _, [request] = ask(f"SELECT (SELECT count FROM ({inner}) s) FROM ledger l LIMIT 3")
    assert pairs(request.query_params)["limit"] == "3"
