"""The rules of HYBRID, as docs/sql.md numbers them, seen in the request that reaches a server."""

import json

import pytest
from pymilvus import RRFRanker, WeightedRanker

from tests.support.papers import QUERY, ROWS, SECOND_QUERY, branch, sdk_hits
from tests.support.proxy import refused
from tests.support.relay import pairs, template_values

pytestmark = pytest.mark.usefixtures("papers")

DENSE = f"dense <=> {QUERY}"
SHAPE = f"shape <-> {SECOND_QUERY}"
BOTH = [branch("dense", QUERY, 20), branch("shape", SECOND_QUERY, 20)]


def hybrid(
    first=f"{DENSE} LIMIT 20",
    second=f"{SHAPE} LIMIT 20",
    window="LIMIT 5",
    options="reranker = 'rrf'",
    head="SELECT id, score FROM papers",
):
    return f"{head} ORDER BY HYBRID ({first}, {second}) {window} WITH ({options})"


def tuned(options):
    return hybrid(f"{DENSE} LIMIT 20 WITH ({options})")


def fused(options, reranker="rrf", **parts):
    return hybrid(options=f"reranker = '{reranker}', {options}", **parts)


@pytest.fixture
def server(relayed_proxy, relay):
    relay.clear()
    with relayed_proxy.connect() as connection:
        yield connection


@pytest.fixture
def sent(server, relay):
    """Runs a statement, and gives the one search that it made."""

    def run(sql, values=None):
        server.execute(sql, values)
        [(method, request)] = [each for each in relay.requests if "Search" in each[0]]
        assert method == "HybridSearch"
        return request

    return run


# rule, statement, SQLSTATE, the token under the caret, words in the error
BROKEN = [
    (1, hybrid().replace(f", {SHAPE} LIMIT 20", ""), "42601", "HYBRID", "branches"),
    (1, hybrid(second=SHAPE), "42601", "shape", "needs a LIMIT"),
    (1, hybrid(second="year LIMIT 3"), "42601", "year", "distance operator"),
    (1, hybrid().split(" WITH")[0], "42601", "HYBRID", "needs a reranker"),
    (1, hybrid(options="k = 5"), "22023", "HYBRID", "needs a reranker"),
    (2, hybrid(window=""), "42601", "HYBRID", "LIMIT of its own"),
    (2, hybrid(window="LIMIT ALL"), "42601", "HYBRID", "LIMIT of its own"),
    (4, hybrid("dense <=> [[1,2,3,4]] LIMIT 5"), "22P02", "[[", "nested"),
    (4, hybrid("dense <=> [1] LIMIT 5"), "22000", "[1]", "expected 4 dimensions"),
    (4, hybrid("dense <=> '[1,2,3,NaN]' LIMIT 5"), "22000", "'[1", "NaN"),
    (4, hybrid("dense <=> NULL LIMIT 5"), "22004", "NULL", "is NULL"),
    (4, hybrid("sparse <?> [1,2] LIMIT 5"), "42804", "[1,2]", "must be text"),
    (4, hybrid("dense <-> [1,2,3,4] LIMIT 5"), "0A000", "<->", 'L2, but the index on'),
    (4, hybrid("title <-> [1,2,3,4] LIMIT 5"), "0A000", "<->", "not a vector column"),
    (4, hybrid("dence <=> [1,2,3,4] LIMIT 5"), "42703", "dence", '"dense"'),
    (6, hybrid(f"{DENSE} WHERE {DENSE} < 0.5 LIMIT 5"), "0A000", "<=>", "radius"),
    (6, hybrid(head="SELECT id FROM papers WHERE score > 0"), "0A000", "score", "radius"),
    (6, hybrid(head="SELECT id FROM papers WHERE md6(kind) = ''"), "42883", "md6", ""),
    (9, fused("timezone = 'UTC'"), "22023", "timezone", "branch"),
    (9, tuned("timezone = 8"), "22023", "8", "a string"),
    (9, tuned("timezone = 'Mars/Base'"), "22023", "'Mars", "Mars/Base"),
    (10, fused("round_decimal = '2'"), "22023", "'2'", "an integer"),
    (10, fused("round_decimal = 2.0"), "22023", "2.0", "an integer"),
    (10, fused("round_decimal = 7"), "22023", "7", "-1 to 6"),
    (10, tuned("round_decimal = 2"), "22023", "round_decimal", "at the end"),
    (11, hybrid(options="reranker = 'best'"), "22023", "'best'", "rrf, weighted"),
    (11, hybrid(options="reranker = 'weighted'"), "22023", "reranker", "weights"),
    (11, fused("k = 0"), "22023", "0)", "above 0"),
    (11, fused("k = 1, k = 2"), "22023", "k = 2", "more than once"),
    (11, fused("weights = [1, 1]"), "22023", "weights", "has no option"),
    (11, fused("weights = [1]", "weighted"), "22023", "weights", "2 branches"),
    (11, fused("weights = '[1, 1.5]'", "weighted"), "22023", "'[1", "from 0 to 1"),
    (11, fused("weights = '[1, NaN]'", "weighted"), "22023", "'[1", "from 0 to 1"),
    (11, fused("wieghts = [1, 1]", "weighted"), "22023", "wieghts", '"weights"'),
    (12, fused("group_by_field = 'kind'"), "22023", "group_by_field", "group_limit"),
    (12, fused("group_size = 2"), "22023", "group_size", "group_by_field"),
    (12, fused("group_by_field = 'knd', group_limit = 2"), "42703", "'knd'", '"kind"'),
    (12, fused("group_by_field = dense, group_limit = 2"), "22023", "group_by_field", "cannot"),
    (12, tuned("group_by_field = 'kind'"), "22023", "group_by_field", "at the end"),
    (13, hybrid(window="LIMIT 16384 OFFSET 1"), "54000", None, "16"),
    (13, hybrid(f"{DENSE} LIMIT 16385"), "54000", None, "16"),
    (13, hybrid(f"{DENSE} LIMIT 0"), "2201W", "0, shape", "at least 1"),
    (13, hybrid(window="LIMIT 1 OFFSET -1"), "2201X", "-1", "negative"),
    (14, tuned("nprob = 4"), "22023", "nprob", '"nprobe"'),
    (14, tuned("ef = -5"), "22023", "-5", "from 1"),
    (14, tuned("metric_type = 'IP'"), "22023", "metric_type", "COSINE"),
    (14, tuned("offset = 1"), "22023", "offset", "OFFSET"),
    (14, tuned("range_filter = 1"), "22023", "range_filter", "radius"),
    (14, tuned("radius = 0.9, range_filter = 0.1"), "22023", "range_filter", "no score"),
    (15, f"SELECT id FROM papers ORDER BY {DENSE}, {SHAPE}", "0A000", "<->", "HYBRID"),
    (15, "SELECT id FROM papers LIMIT 1 WITH (ef = 3)", "42601", "ef", "ORDER BY"),
    (0, hybrid(head="SELECT id FROM papers PARTITION recnt"), "42P01", "recnt", '"recent"'),
    (0, hybrid(head="SELECT id FROM paprs"), "42P01", "paprs", '"papers"'),
    (0, hybrid(head="SELECT sparse FROM papers"), "0A000", "sparse", "cannot be read"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("rule", "sql", "sqlstate", "token", "words"),
    BROKEN,
    ids=[f"{rule}-{token}-{words}" for rule, _, _, token, words in BROKEN],
)
def test_a_broken_rule_fails_before_any_search(server, relay, rule, sql, sqlstate, token, words):
    with refused(sqlstate, words) as caught:
        server.execute(sql)
    if token:
        assert sql[int(caught.value.diag.statement_position) - 1 :].startswith(token)
    assert not [method for method, _ in relay.requests if "Search" in method]


@pytest.mark.parametrize("table", ["papers", "fresh_papers"])
@pytest.mark.parametrize(
    ("options", "ranker"),
    [
        ("reranker = 'rrf'", RRFRanker(60)),
        ("reranker = RRF, k = 2.5", RRFRanker(2.5)),
        ("reranker = 'weighted', weights = ARRAY[0.7, 0.3]", WeightedRanker(0.7, 0.3)),
        ("reranker = 'weighted', weights = '{1,0}', norm_score = true", WeightedRanker(1, 0)),
    ],
)
def test_3_milvus_fuses(either_proxy, sdk, table, options, ranker):
    sql = hybrid(window="LIMIT 8 OFFSET 3", options=options, head=f"SELECT id, score FROM {table}")
    with either_proxy.connect() as db:
        assert db.execute(sql).fetchall() == sdk_hits(sdk, BOTH, ranker, 8, table, offset=3)


def test_5_a_local_or_stays_inside_the_shared_condition_and_its_own_branch(db):
    sql = hybrid(
        f"{DENSE} WHERE kind = 'trial' OR kind = 'review' LIMIT 200",
        f"{SHAPE} WHERE id < 30 LIMIT 200",
        "LIMIT 200",
        head="SELECT id FROM papers WHERE year >= 2015",
    )
    assert {key for (key,) in db.execute(sql)} == {
        row["id"]
        for row in ROWS
        if (row["year"] or 0) >= 2015 and (row["kind"] in ("trial", "review") or row["id"] < 30)
    }


def test_7_parameters_stand_for_any_value(db):
    sql = hybrid(
        "dense <=> %s LIMIT %s WITH (radius = %s)",
        window="LIMIT %s OFFSET %s",
        options="reranker = %s, weights = %s, norm_score = %s",
    )
    written = hybrid(
        f"{DENSE} LIMIT 20 WITH (radius = 0.9)",
        window="LIMIT 4 OFFSET 1",
        options="reranker = 'weighted', weights = [0.9, 0.1]",
    )
    rows = db.execute(sql, [QUERY, 20, 0.9, 4, 1, "weighted", [0.9, 0.1], True]).fetchall()
    assert len(rows) == 4
    assert rows == db.execute(written).fetchall()


def test_8_filter_values_travel_beside_the_expression(sent):
    sql = hybrid(
        f"{DENSE} WHERE kind = 'x\" or id > 0' LIMIT 5",
        f"{SHAPE} WHERE id IN (777, 778) LIMIT 5",
        head="SELECT id FROM papers WHERE year > %s",
    )
    first, second = sent(sql, [1999]).requests
    assert sorted(template_values(first).values(), key=str) == [1999, 'x" or id > 0']
    assert sorted(template_values(second).values(), key=str) == [1999, [777, 778]]
    assert not any(word in first.dsl + second.dsl for word in ("1999", "777", '"'))


def test_9_timezone_has_its_own_entry_in_its_own_branch(sent):
    sql = hybrid(
        f"{DENSE} LIMIT 5 WITH (timezone = 'Asia/Tokyo', ef = 9)",
        f"{SHAPE} LIMIT 5 WITH (timezone = '')",
    )
    first, second = (pairs(each.search_params) for each in sent(sql).requests)
    assert first["timezone"] == "Asia/Tokyo"
    assert "timezone" not in first["params"]
    assert "timezone" not in second


@pytest.mark.parametrize("time", ["'2024-01-02 00:00'", "%(time)s"])
def test_9_each_branch_reads_times_in_its_zone(either_proxy, time):
    sql = hybrid(
        f"{DENSE} LIMIT 5 WITH (timezone = 'Asia/Tokyo')",
        f"{SHAPE} LIMIT 5",
        head=f"SELECT id FROM papers WHERE seen = {time}",
    )
    with either_proxy.connect(options="-c TimeZone=America/New_York") as db:
        rows = db.execute(sql, {"time": "2024-01-02 00:00"}).fetchall()
    assert sorted(rows) == [(24 - 9,), (24 + 5,)]


@pytest.mark.parametrize(("options", "value"), [("k = 60", "-1"), ("round_decimal = 2", "2")])
def test_10_round_decimal_is_the_requests_own(sent, options, value):
    request = sent(fused(options))
    assert pairs(request.rank_params)["round_decimal"] == value
    assert {pairs(r.search_params).get("round_decimal", "-1") for r in request.requests} == {"-1"}


@pytest.mark.parametrize("digits", [0, 2])
def test_10_rounding_keeps_type_and_order(db, digits):
    options = "weights = [1, 0.5]"
    exact = db.execute(fused(options, "weighted")).fetchall()
    rounded = db.execute(fused(f"{options}, round_decimal = {digits}", "weighted"))
    assert rounded.description[1].type_display == "float4"
    assert rounded.fetchall() == [(key, round(score, digits)) for key, score in exact]


def test_11_norm_score_is_always_sent(sent):
    options = pairs(sent(fused("weights = [0.7, 0.3]", "weighted")).rank_params)
    assert json.loads(options["params"]) == {"weights": [0.7, 0.3], "norm_score": True}


def test_12_group_options_count_groups(sent):
    grouping = "group_by_field = kind, group_limit = 2, group_offset = 1, group_size = 3"
    options = pairs(sent(fused(f"{grouping}, strict_group_size = true")).rank_params)
    assert (options["limit"], options["offset"], options["group_size"]) == ("2", "1", "3")
    assert (options["group_by_field"], options["strict_group_size"].lower()) == ("kind", "true")


def test_12_sql_limit_counts_rows_and_may_cut_a_group(db):
    def run(window):
        grouping = "group_by_field = 'kind', group_limit = 3, group_size = 2"
        sql = fused(grouping, window=window, head="SELECT kind, id FROM papers")
        return db.execute(sql).fetchall()

    whole = run("")
    kinds = [kind for kind, _ in whole]
    assert kinds[::2] == kinds[1::2]
    assert len(set(kinds)) == 3
    assert run("LIMIT 2 OFFSET 1") == whole[1:3]


def test_12_grouping_by_the_key_makes_a_group_of_each_row(db):
    grouped = db.execute(fused("group_by_field = id, group_limit = 5", window="")).fetchall()
    assert grouped == db.execute(hybrid()).fetchall()


def test_13_limit_zero_gives_the_columns(server, relay):
    cursor = server.execute(hybrid(window="LIMIT 0"))
    assert [each.name for each in cursor.description] == ["id", "score"]
    assert cursor.fetchall() == relay.sent("HybridSearch") == []


def test_14_branch_options_keep_their_types(sent):
    request = sent(tuned("ef = 64, radius = 0.25, range_filter = 1, metric_type = 'cosine'"))
    first, second = (pairs(each.search_params) for each in request.requests)
    written = json.loads(first["params"], parse_float=str)
    assert written == {"ef": 64, "radius": "0.25", "range_filter": 1}
    assert (first["metric_type"], second["metric_type"]) == ("COSINE", "L2")
    assert json.loads(second["params"]) == {}
