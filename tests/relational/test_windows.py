"""Windows, aggregates and set-returning functions come before a search's LIMIT and OFFSET."""

import pytest

from tests.support.papers import QUERY
from tests.support.proxy import refused

HYBRID = f"HYBRID (dense <=> '{QUERY}' LIMIT 30, sparse <?> 'bone dose' LIMIT 30)"
GROUPS = "group_by_field = 'kind', group_limit = 3, group_size = 4"
SEARCHES = {
    "hybrid": f"ORDER BY {HYBRID} {{}} WITH (reranker = 'rrf')",
    "rounded": f"ORDER BY {HYBRID} {{}} WITH (reranker = 'rrf', round_decimal = 2)",
    "grouped": f"ORDER BY {HYBRID} {{}} WITH (reranker = 'rrf', {GROUPS})",
    "bm25": "WHERE year > 2004 ORDER BY sparse <?> 'bone' {}",
    "ring": f"ORDER BY dense <=> '{QUERY}' {{}} WITH (radius = 0.3)",
    "nearest": f"ORDER BY dense <=> '{QUERY}' {{}}",
}


@pytest.fixture
def rows(db, papers):
    return lambda sql, *values: db.execute(sql, values or None).fetchall()


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
@pytest.mark.parametrize(
    "computed",
    [
        "count(*) OVER (), sum(id) OVER (PARTITION BY kind), lead(id) OVER (ORDER BY id DESC)",
        "rank() OVER (ORDER BY score DESC), score",
        "generate_series(1, mod(id, 3))",
    ],
)
def test_the_select_list_sees_all_rows(rows, search, computed):
    everything = f"SELECT id, kind, score FROM papers {search.format('LIMIT 999')}"
    numbered = f"SELECT *, row_number() OVER () AS place FROM ({everything}) hits"
    expected = rows(f"SELECT id, {computed} FROM ({numbered}) hits ORDER BY place")
    assert len(expected) > 7
    asked = f"SELECT id, {computed} FROM papers {search}"
    assert rows(asked.format("LIMIT 4")) == expected[:4]
    assert rows(asked.format("LIMIT %s OFFSET %s"), 4, 3) == expected[3:7]
    assert rows(asked.format("LIMIT 0")) == []


def test_row_numbers_go_on_after_the_offset(rows):
    search = SEARCHES["hybrid"].format("LIMIT 2 OFFSET 5")
    plain = rows(f"SELECT *, branch_rank(1) FROM papers {search}")
    numbered = rows(f"SELECT *, branch_rank(1), row_number() OVER () FROM papers {search}")
    assert numbered == [(*plain[0], 6), (*plain[1], 7)]


def test_the_limit_may_follow_a_bracket(rows):
    [(total,)] = rows("SELECT count(*) FROM (SELECT 1 FROM papers ORDER BY sparse <?> 'bone') s")
    assert rows("(SELECT count(*) OVER () FROM papers ORDER BY sparse <?> 'bone') LIMIT 1") == [
        (total,)
    ]


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_an_aggregate_leaves_nothing_to_rank(rows, search):
    with refused("42803") as caught:
        rows(f"SELECT sum(id) FROM papers {search.format('LIMIT 3')}")
    assert "pgmilvus" not in caught.value.diag.message_primary


def test_what_cannot_be_seen_whole_is_refused(rows):
    search = SEARCHES["hybrid"].format("LIMIT 3")
    with refused("54000"):
        rows(f"SELECT count(*) OVER () FROM papers {search.replace('LIMIT 30', 'LIMIT 9000')}")
    with refused("0A000", "whole rows"):
        rows(f"SELECT to_jsonb(papers), count(*) OVER () FROM papers {search}")
