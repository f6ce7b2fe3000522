"""When two answers count as the same."""

import pytest

from proxy.check.cases import Answer, Case
from proxy.errors import SqlError


def rows(text):
    found = [tuple(None if x == "-" else x for x in each.split(":")) for each in text.split()]
    return Answer(found, f"SELECT {len(found)}")


SCAN, SORTED = Case("SELECT a FROM t"), Case("SELECT a FROM t ORDER BY a")
SEARCH = Case("SELECT id, score FROM t ORDER BY v <=> q LIMIT 2 OFFSET 1", page=slice(1, 3))
RANKING = rows("1:0.9 2:0.8 3:0.5 4:0.5 5:0.1")
DUPLICATE, OTHER = Answer(error=SqlError("23505", "taken")), Answer(error=SqlError("58000", "no"))


@pytest.mark.parametrize(
    ("case", "got", "expected", "agree"),
    [
        (SCAN, rows("2 - 1"), rows("1 2 -"), True),
        (SORTED, rows("2 1"), rows("1 2"), False),
        (SCAN, rows("1 1 2"), rows("1 2 2"), False),
        (SCAN, rows("1"), rows("1 2"), False),
        (SCAN, rows("1:"), rows("1:-"), False),
        (SCAN, rows("0.1"), rows("0.10000001"), False),
        (Case("DELETE FROM t"), Answer(tag="DELETE 2"), Answer(tag="DELETE 1"), False),
        (SEARCH, rows("2:0.800001 3:0.5"), RANKING, True),
        (SEARCH, rows("2:0.8 4:0.5"), RANKING, True),
        (SEARCH, rows("2:0.8 5:0.5"), RANKING, False),
        (SEARCH, rows("2:0.801 3:0.5"), RANKING, False),
        (SEARCH, rows("3:0.5 2:0.8"), RANKING, False),
        (SEARCH, rows("2:0.8"), RANKING, False),
        (SEARCH, rows("3:0.5 3:0.5"), rows("1:0.9 3:0.5 4:0.5"), False),
        (SCAN, OTHER, OTHER, False),
        (Case("INSERT", fails_with="23505"), DUPLICATE, Answer(), True),
        (Case("INSERT", fails_with="23505"), OTHER, Answer(), False),
        (Case("INSERT", fails_with="23505"), Answer(tag="INSERT 0 1"), Answer(), False),
        (Case("FLUSH TABLE t", reference=""), OTHER, Answer(), False),
    ],
)
def test_agreement(case, got, expected, agree):
    assert (case.difference(got, expected) is None) == agree


def test_long_answers_are_shown_where_they_part():
    right = " ".join(map(str, range(1000)))
    got, expected = SCAN.difference(rows(right.replace(" 500 ", " ")), rows(right))
    assert got == "SELECT 999: ... (496) (497) (498) (499) (501) (502) (503) (504) ..."
    assert expected == "SELECT 1000: ... (496) (497) (498) (499) (500) (501) (502) (503) ..."
