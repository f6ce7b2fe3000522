import pytest

from tests.support.matrix import refused_with
from tests.support.papers import QUERY, SECOND_QUERY
from tests.support.proxy import refused

SEARCHES = [
    ("dense", f"<=> '{QUERY}'", QUERY, "year > 2004", 30),
    ("shape", f"<-> '{SECOND_QUERY}'", SECOND_QUERY, "id > 0", 25),
    ("terms", "<#> '{1: 0.5, 3: 2}'", {1: 0.5, 3: 2.0}, "id < 100", 20),
    ("sparse", "<?> 'vitamin dose'", "vitamin dose", "id > 0", 40),
]
FOUR = ", ".join(f"{c} {query} WHERE {where} LIMIT {n}" for c, query, _, where, n in SEARCHES)
TWO = f"dense <=> '{QUERY}' LIMIT 20, sparse <?> 'vitamin' LIMIT 20"
SEARCH = f"FROM papers ORDER BY HYBRID ({TWO}) LIMIT 8 WITH (reranker = 'rrf')"
WEIGHTED = "reranker = 'weighted', weights = '[0.9, 0.5, 0.25, 0.1]'"
DECAY = "reranker = 'decay', field = 'year', origin = 2020, scale = 8, offset = 1"
NO_DECAY = refused_with("rerank_functions_are_ignored", "no_nullable_reranker_input")
RERANKERS = [
    "reranker = 'rrf'",
    "reranker = 'rrf', k = 1.5",
    WEIGHTED,
    pytest.param(
        f"{WEIGHTED}, norm_score = false", marks=refused_with("weighted_adds_raw_distances")
    ),
    pytest.param(f"{DECAY}, function = 'gauss'", marks=NO_DECAY),
    pytest.param(
        f"{DECAY}, function = 'exp', score_mode = 'sum', norm_score = false", marks=NO_DECAY
    ),
    pytest.param(f"{DECAY}, function = 'linear', score_mode = 'avg', decay = 0.3", marks=NO_DECAY),
]


def calls(function, count):
    return ", ".join(f"{function}({n + 1})" for n in range(count))


@pytest.mark.parametrize("reranker", RERANKERS)
def test_shares_add_up_and_change_nothing(db, papers, reranker):
    search = f"FROM papers ORDER BY HYBRID ({FOUR}) LIMIT 50 OFFSET 3 WITH ({reranker})"
    rows = db.execute(f"SELECT id, score, {calls('branch_share', 4)} {search}").fetchall()
    assert [row[:2] for row in rows] == db.execute(f"SELECT id, score {search}").fetchall()
    assert len(rows) == 50
    assert [sum(row[2:]) for row in rows] == pytest.approx([row[1] for row in rows], abs=1e-6)


@pytest.mark.parametrize("table", ["papers", "fresh_papers"])
def test_ranks_and_scores_are_those_of_the_sdk(either, sdk, table):
    rows = either.execute(
        f"SELECT id, {calls('branch_rank', 4)}, {calls('branch_score', 4)} FROM {table}"
        f" ORDER BY HYBRID ({FOUR}) LIMIT 120 WITH (reranker = 'rrf')"
    ).fetchall()
    for index, (field, _, query, where, limit) in enumerate(SEARCHES):
        [hits] = sdk.search(table, [query], where, limit, anns_field=field)
        ours = sorted((row[1 + index], row[0], row[5 + index]) for row in rows if row[1 + index])
        assert ours == [
            (rank, hit["id"], pytest.approx(hit["distance"], rel=1e-5))
            for rank, hit in enumerate(hits, 1)
        ]
        assert all((row[1 + index] is None) == (row[5 + index] is None) for row in rows)


@pytest.mark.parametrize(
    "search",
    [
        f"papers PARTITION recent ORDER BY HYBRID ({TWO}) LIMIT 9 WITH (reranker = 'rrf')",
        f"papers ORDER BY HYBRID (dense <=> '{QUERY}' LIMIT 30 WITH (radius = 0.5,"
        " range_filter = 0.9), sparse <?> 'nothing' LIMIT 5) LIMIT 9 WITH (reranker = 'rrf')",
        f"papers ORDER BY HYBRID ({TWO}) LIMIT 4 OFFSET 1 WITH (reranker = 'rrf',"
        " group_by_field = 'kind', group_limit = 3, group_size = 2)",
    ],
)
def test_the_branches_are_searched_as_they_are_fused(db, papers, search):
    rows = db.execute(f"SELECT id, score, {calls('branch_rank', 2)} FROM {search}").fetchall()
    assert rows
    assert [row[:2] for row in rows] == db.execute(f"SELECT id, score FROM {search}").fetchall()
    for _, score, *ranks in rows:
        assert score == pytest.approx(sum(1 / (60 + rank) for rank in ranks if rank))


def test_a_server_is_asked_to_group_each_branch(relayed, relay):
    relayed.execute(
        f"SELECT branch_rank(1) FROM papers ORDER BY HYBRID ({TWO})"
        " WITH (reranker = 'weighted', weights = [1, 1], group_by_field = 'kind', group_limit = 3)"
    )
    asked = [{each.key: each.value for each in sent.search_params} for sent in relay.sent("Search")]
    assert [each["group_by_field"] for each in asked] == ["kind", "kind"]


def test_shares_add_up_to_the_score_before_it_is_rounded(either):
    search = SEARCH.replace("'rrf'", "'weighted', weights = [0.3, 0.7], round_decimal = 2")
    rows = either.execute(f"SELECT score, {calls('branch_share', 2)} {search}").fetchall()
    assert [score for score, _, _ in rows] == [round(one + other, 2) for _, one, other in rows]
    assert any(abs(score - one - other) > 1e-4 for score, one, other in rows)


def test_branches_are_searched_alone_only_when_asked_for(relayed, relay):
    def searches(targets):
        relay.clear()
        relayed.execute(f"SELECT {targets} {SEARCH}")
        return sorted(name for name, _ in relay.requests if name.endswith("Search"))

    assert searches("id, score") == ["HybridSearch"]
    assert searches("branch_rank(1), branch_share(1)") == ["HybridSearch", "Search", "Search"]


def test_calls_stand_in_expressions_and_subqueries(db, papers):
    native = db.execute(f"SELECT id, branch_rank(1), branch_share(2) {SEARCH}")
    expected, types = native.fetchall(), [(c.name, c.type_code) for c in native.description]
    around = db.execute(f"SELECT * FROM (SELECT id, branch_rank(1), branch_share(2) {SEARCH}) s")
    assert around.fetchall() == expected
    assert [(c.name, c.type_code) for c in around.description] == types
    computed = db.execute(
        f"SELECT CASE WHEN branch_rank(1) IS NULL THEN 0 ELSE branch_rank(1) END,"
        f" round(branch_share(2)::numeric, 3)::float8 {SEARCH}"
    )
    assert computed.fetchall() == [(rank or 0, round(share, 3)) for _, rank, share in expected]
    starred = db.execute(f"SELECT *, -branch_rank(1) AS r {SEARCH}")
    assert [each.name for each in starred.description][-3:] == ["terms", "score", "r"]


def test_no_rows_need_no_account(either):
    search = SEARCH.replace("LIMIT 8", "LIMIT 8 OFFSET 500")
    assert either.execute(f"SELECT id, branch_rank(1) {search}").fetchall() == []
    assert either.execute(f"SELECT id, -branch_rank(1) {search}").fetchall() == []


@pytest.mark.parametrize(
    ("sql", "sqlstate", "saying"),
    [
        (f"SELECT branch_rank(0) {SEARCH}", "22023", "from 1 to 2"),
        (f"SELECT branch_score(id) {SEARCH}", "22023", "from 1 to 2"),
        (f"SELECT abs(branch_share(3)) {SEARCH}", "22023", "from 1 to 2"),
        (f"SELECT abs(branch_share(1, 2)) {SEARCH}", "22023", "from 1 to 2"),
        ("SELECT branch_rank(1) FROM papers", "0A000", "HYBRID"),
        (f"SELECT branch_rank(1) FROM (SELECT id {SEARCH}) s", "42883", "branch_rank"),
    ],
)
def test_wrong_calls(db, papers, sql, sqlstate, saying):
    with refused(sqlstate, saying):
        db.execute(sql)
