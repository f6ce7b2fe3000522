"""The table of releases in the docs says what `Feature` says."""

import re
from itertools import takewhile
from pathlib import Path

import pytest

from proxy.catalog.capabilities import Feature, capabilities_of
from proxy.errors import SqlError

PAGE = Path(__file__).parents[2] / "docs" / "engines.md"
# These change only what is sent. The filters' rows come first, and the companion makes up for them.
FILTERS = set(takewhile(lambda each: each is not Feature.SNAPSHOTS, Feature))
UNSEEN = FILTERS - {Feature.PHRASE_MATCH} | {Feature.SHORT_REPLIES}


def releases(row):
    first, is_lost = row.since[0], "." in row.until
    return f"{first}, before {row.until}" if is_lost else first


def test_the_docs_list_each_feature_that_a_user_can_miss():
    section = PAGE.read_text().split("\n## Releases\n")[1].split("\n## ")[0].replace("`", "")
    listed = [
        (what, since)
        for since, lacks in re.findall(r"^\| (\d.*?) \| (.*?) \| .+ \|$", section, re.MULTILINE)
        for what in lacks.split("; ")
    ]
    rows = [each.value for each in Feature if each not in UNSEEN and each.value.since]
    assert sorted(listed) == sorted((row.what.replace("`", ""), releases(row)) for row in rows)


@pytest.mark.parametrize(
    ("version", "stated", "helps"),
    [("Milvus 2.6", None, True), ("Milvus 2.6", "2.6.2", False), ("Milvus 2.5", None, False)],
)
def test_a_refusal_names_the_setting_only_where_it_can_help(version, stated, helps):
    with pytest.raises(SqlError) as caught:
        capabilities_of(version, stated).require(Feature.TIMESTAMPTZ)
    assert ("set milvus.release" in caught.value.hint) == helps
