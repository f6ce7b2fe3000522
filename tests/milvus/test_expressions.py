import random
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from proxy.catalog.capabilities import capabilities_of
from proxy.catalog.schema import Field, Storage
from proxy.conditions.comparisons import like_bounds
from proxy.conditions.filters import ALWAYS, NEVER, IsEmpty, Like, Path, all_of, compare, one_of
from proxy.conditions.releases import for_release
from proxy.engine.expressions import parse
from proxy.errors import NotNative
from proxy.milvus.translate.expressions import render, write_literal
from proxy.pgtypes import INT8, JSONB, TEXT, TIMESTAMPTZ

KEY = Field("id", 1, INT8, Storage.INT64, primary=True)
TITLE = Field("title", 2, TEXT, Storage.VARCHAR)
AT = Field("at", 3, TIMESTAMPTZ, Storage.TIMESTAMPTZ)
TAGS = Field("tags", 4, TEXT, Storage.ARRAY)
PATH = Path(Field("m", 5, JSONB, Storage.JSON), ("k",))
NOON = datetime(2024, 7, 1, 12, tzinfo=ZoneInfo("Europe/Paris"))


def test_any_text_is_written_as_one_token_that_reads_back():
    chance = random.Random(1)
    for _ in range(2000):
        text = "".join(chance.choices("\\\"'\n\r\tnux0{}%é𠀀 ", k=chance.randrange(8)))
        assert parse(write_literal(text), "UTC").value == text


@pytest.mark.parametrize(
    ("version", "rows", "text", "values"),
    [
        ("2.6.0", ALWAYS, "", {}),
        (
            "2.6.0",
            all_of(compare(TITLE, "=", '"'), one_of(KEY, [1, 2, 1])),
            "title == {v0} and id in {v1}",
            {"v0": '"', "v1": [1, 2]},
        ),
        ("2.6.15", one_of(KEY, [1, 2], negated=True), "id not in [1, 2]", {}),
        ("2.6.16", one_of(KEY, [1, 2], negated=True), "id not in {v0}", {"v0": [1, 2]}),
        ("2.6.15", Like(TITLE, "%a", True), '(not (title like "%a"))', {}),
        ("2.3.5", one_of(KEY, [-(2**63), 1]), "id in [-9223372036854775807 - 1, 1]", {}),
        ("2.3.5", compare(TITLE, "=", "日𠀀"), r'title == "日\U00020000"', {}),
        ("2.3.5", IsEmpty(TAGS, True), "array_length(tags) != 0", {}),
        ("2.4.9", compare(TITLE, "=", '"'), r'title == "\""', {}),
        ("2.6.0", Like(TITLE, "%a%", False), 'title like "%a%"', {}),
        ("3.1.0", Like(TITLE, "%a%", False), "title like {v0}", {"v0": "%a%"}),
        ("2.6.0", compare(AT, "<", NOON), 'at < ISO "2024-07-01T10:00:00Z"', {}),
    ],
)
def test_values_travel_as_templates_where_the_engine_takes_them(version, rows, text, values):
    expression = render(rows, capabilities_of(version), KEY)
    assert (expression.text, expression.values) == (text, values)


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        (one_of(PATH, ["true", True]), 'm["k"] == "true" or (m["k"] == true and m["k"] != false)'),
        (one_of(PATH, ["7", 7]), 'm["k"] == "7" or (m["k"] >= 7.0 and m["k"] <= 7.0)'),
        (compare(PATH, ">", float(2**53 + 1)), 'm["k"] > 9007199254740994.0'),
    ],
)
def test_a_server_gets_no_json_values_that_it_would_merge_or_round(rows, text):
    can = capabilities_of("2.4.9")
    assert render(for_release(can, rows), can, KEY).text == text


def test_a_long_chain_stays_within_the_49_levels_of_early_releases():
    def depth(node):
        operands = getattr(node, "operands", ())
        return len(operands) - 1 + max(map(depth, operands)) if operands else 0

    rows = all_of(*(compare(KEY, ">", each) for each in range(3000)))
    text = render(rows, capabilities_of("2.3.5"), KEY).text
    assert depth(parse(text, "UTC")) < 49
    assert text.count(">") == 3000


def test_milvus_2_3_gets_only_the_prefix_of_a_pattern():
    prefix = all_of(compare(TITLE, ">=", "a%"), compare(TITLE, "<", "a&"))
    assert like_bounds(capabilities_of("2.3.5"), TITLE, r"a\%%x%", False) == (NEVER, prefix)


@pytest.mark.parametrize("name", ["like", "IN", "exists", "true", "text_match", "a b"])
def test_a_field_that_milvus_cannot_name_is_refused(name):
    with pytest.raises(NotNative, match=f'field named "{name}"'):
        render(compare(Field(name, 2, INT8, Storage.INT64), "=", 1), capabilities_of("2.6.0"), KEY)
