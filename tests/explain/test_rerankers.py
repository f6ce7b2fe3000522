from datetime import UTC, datetime, timedelta

import pytest
from pymilvus import Function, FunctionType
from pymilvus.client.prepare import Prepare

from tests.support.engine import embedded_only
from tests.support.papers import QUERY, branch, sdk_hits
from tests.support.proxy import proxy_on, refused, start_proxy
from tests.support.relay import pairs

SEARCH = (
    f"SELECT id, score FROM papers ORDER BY HYBRID (dense <=> '{QUERY}' LIMIT 30,"
    " sparse <?> 'vitamin' LIMIT 30) LIMIT 10 WITH ({})"
)
YEAR = "reranker = 'decay', field = 'year', function = 'exp', origin = 2020"
SEEN = "reranker = 'decay', field = 'seen', function = 'exp'"
MODEL = "reranker = 'model', field = 'body', provider = 'cohere', model_name = 'm', query = 'e \"'"
DAY = 86_400e6


@pytest.fixture(scope="module")
def lenient(milvus_uri, papers):
    """A connection, and its relay, to a server that takes all rerankers. No one release does."""
    with proxy_on("v2.6.26+null-inputs", milvus_uri, ()) as (proxy, relay), proxy.connect() as db:
        yield db, relay


def function(field, **params):
    return Function(params["reranker"], FunctionType.RERANK, [field], params=params)


def sent_function(lenient, options, arguments=None):
    """The call is stopped at the relay: the embedded engine behind it has no model."""
    relayed, relay = lenient
    relay.fail("HybridSearch", 65535, "stopped here")
    with pytest.raises(Exception, match="stopped here"):
        relayed.execute(SEARCH.format(options), arguments)
    request = relay.sent("HybridSearch")[-1]
    assert "strategy" not in pairs(request.rank_params)
    return request.function_score.functions[0]


@pytest.mark.parametrize(
    "params",
    [
        {"function": "gauss", "origin": 2020, "scale": 5},
        {"function": "exp", "origin": 2000.5, "scale": 3, "offset": 2, "score_mode": "sum"},
        {"function": "linear", "origin": 2010, "scale": 9, "decay": 0.2, "norm_score": False},
    ],
)
def test_decay_ranks_as_the_sdk_does(db, papers, sdk, params):
    options = ", ".join(f"{name} = %({name})s" for name in params)
    rows = db.execute(SEARCH.format(f"reranker = 'decay', field = year, {options}"), params)
    norm_score = str(params.get("norm_score", True)).lower()
    ranker = function("year", reranker="decay", **params | {"norm_score": norm_score})
    branches = [branch("dense", QUERY, 30), branch("sparse", "vitamin", 30)]
    assert rows.fetchall() == sdk_hits(sdk, branches, ranker, 10, output_fields=["id"])


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("origin = '2024-01-02 09:00', scale = '1 week', offset = '36 hours'", None),
        ("origin = timestamp '2024-01-02 09:00', scale = interval '7d', offset = '1.5 days'", None),
        (
            "origin = %s, scale = %s, offset = %s",
            [datetime(2024, 1, 2, tzinfo=UTC), timedelta(7), "36:00"],
        ),
    ],
)
def test_times_and_durations_become_microseconds(lenient, options, arguments):
    lenient[0].execute("SET TIME ZONE 'Asia/Tokyo'")
    sent = pairs(sent_function(lenient, f"{SEEN}, {options}", arguments).params)
    spans = [float(sent[name]) for name in ("origin", "scale", "offset")]
    assert spans == [1_704_153_600e6, 7 * DAY, 1.5 * DAY]


def test_now_is_the_time_of_each_run(lenient):
    options = f"{SEEN}, origin = now(), scale = '1 day'"
    first, second = (pairs(sent_function(lenient, options).params) for _ in "ab")
    assert float(first["origin"]) < float(second["origin"])


def test_a_model_is_asked_for_as_the_sdk_does(lenient):
    sent = sent_function(lenient, f"{MODEL}, max_client_batch_size = 8")
    options = {"provider": "cohere", "queries": ['e "'], "model_name": "m"}
    ranker = function("body", reranker="model", **options, max_client_batch_size=8)
    assert sent == Prepare.ranker_to_function_score(ranker).functions[0]


@pytest.mark.parametrize(
    ("options", "sqlstate", "saying"),
    [
        (YEAR, "22023", '"scale"'),
        (f"{YEAR}, scale = 0", "22023", "above 0"),
        (f"{YEAR}, scale = '7 days'", "22023", "a number"),
        (f"{YEAR}, scale = 1, offset = -1", "22023", "at least 0"),
        (f"{YEAR}, scale = 1, decay = 1", "22023", "below 1"),
        (f"{YEAR}, scale = 1, score_mode = 'min'", "22023", "'max', 'sum', 'avg'"),
        (f"{YEAR}, scale = 1, k = 1", "22023", 'no option "k"'),
        (f"{YEAR}, scale = 1".replace("exp", "cubic"), "22023", "'gauss'"),
        (f"{YEAR}, scale = 1".replace("year", "yaer"), "42703", "year"),
        (f"{YEAR}, scale = 1".replace("year", "kind"), "22023", "cannot decay"),
        (f"{YEAR}, scale = 1, group_by_field = 'kind', group_limit = 2", "0A000", "cannot group"),
        (f"{SEEN}, origin = now(), scale = 7", "22023", "duration"),
        (f"{SEEN}, origin = now(), scale = '-1 day'", "22023", "positive duration"),
        (f"{SEEN}, origin = 'soon', scale = '1 day'", "22023", "a time"),
        ("reranker = 'rrf', scale = 1", "22023", 'no option "scale"'),
        ("reranker = 'rrf', offset = 1", "22023", "before WITH"),
        (f"{MODEL}, endpoint = 'somewhere'", "22023", "server's configuration"),
        (f"{MODEL}, credential = 'name'", "22023", "server's configuration"),
        (MODEL.replace("cohere", "tei"), "0A000", "endpoint"),
        (MODEL.replace("cohere", "other"), "22023", "'voyageai'"),
        (MODEL.replace("body", "year"), "22023", "reads text"),
        (MODEL.replace(", model_name = 'm'", ""), "22023", '"model_name"'),
    ],
)
def test_wrong_options_stop_before_any_search(relayed, relay, options, sqlstate, saying):
    with refused(sqlstate, saying):
        relayed.execute(SEARCH.format(options))
    assert not relay.sent("HybridSearch")


def test_a_model_has_no_shares(relayed):
    with refused("0A000", "branch_rank"):
        relayed.execute(SEARCH.format(MODEL).replace("score", "branch_share(1)"))


@embedded_only
def test_the_embedded_engine_has_no_model(db, papers):
    with refused("0A000", "the reranker model"):
        db.execute(SEARCH.format(MODEL))


def test_the_embedded_engine_decays_by_time_as_by_seconds(tmp_path):
    search = (
        "SELECT id, score, branch_share(1) + branch_share(2) AS shares FROM news"
        " ORDER BY HYBRID (v <=> '[1, 0]' LIMIT 5, v <=> '[1, 1]' LIMIT 5) LIMIT 5"
        " WITH (reranker = 'decay', function = 'exp', {})"
    )
    by_time = search.format("field = 'seen', origin = now(), scale = '1 day'")
    by_seconds = search.format("field = 'epoch', origin = extract(epoch from now()), scale = 86400")
    with start_proxy(tmp_path / "news.db") as proxy, proxy.connect() as db:
        db.execute("""
            CREATE TABLE news (id int PRIMARY KEY, seen timestamptz, epoch bigint, v vector(2));
            INSERT INTO news SELECT age, at, extract(epoch from at), '[1, 0]'
            FROM generate_series(0, 2) age, LATERAL (SELECT now() - age * interval '24h' AS at) t;
            INSERT INTO news VALUES (3, NULL, NULL, '[1, 0]')""")
        db.execute(f"CREATE VIEW timed AS {by_time}; CREATE VIEW counted AS {by_seconds}")
        factors = enumerate([1, 0.5, 0.25, 0])
        expected = [pytest.approx((key, each, each), abs=1e-3) for key, each in factors]
        for sql in by_time, by_seconds, "TABLE timed", "TABLE counted":
            assert db.execute(sql).fetchall() == expected
        assert "as row 2" in str(db.execute(f"EXPLAIN (ANALYZE, KEY 1) {by_time}").fetchall())


@pytest.mark.parametrize("moment", ["2024-01-02 03:04:05.5+09", "1960-01-01 00:00+00"])
def test_the_epoch_is_the_companions(db, moment):
    sql = f"SELECT extract(epoch from timestamptz '{moment}')::text"
    assert db.execute(sql).fetchall() == db.execute(f"{sql} FROM (SELECT 1) s").fetchall()
