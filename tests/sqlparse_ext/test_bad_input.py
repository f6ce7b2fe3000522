import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sqlparse_ext import ParseError, parse
from sqlparse_ext.errors import MAX_DEPTH
from sqlparse_ext.lexer import Tokens
from tests.support.syntax import command, refusal

HYBRID = "SELECT * FROM t ORDER BY HYBRID "

# ^ marks the caret.
ERRORS = [
    ("SELECT 'é😀日本語', ?, [1,2] FROM ^FROM", "42601", 'at or near "FROM"'),
    ("SELECT 'é' FROM ^", "42601", "at end of input"),
    ("SELECT 1 WITH (a = 1) OFFSET ^", "42601", "at end of input"),
    ("SELECT * FROM ^[1,2]", "42601", 'at or near "[1,2]"'),
    ("SELECT * FROM ^?", "42601", 'at or near "?"'),
    ("SELECT 'a' /* é */\n^'b'", "42601", "at or near \"'b'\""),
    ("SELECT 1^)", "42601", 'at or near ")"'),
    ("SELECT ^'a", "42601", "unterminated quoted string"),
    ("SELECT ^E'a\\'", "42601", "unterminated quoted string"),
    ('SELECT ^"a', "42601", "unterminated quoted identifier"),
    ("SELECT ^$a$ $b$", "42601", "unterminated dollar-quoted string"),
    ("SELECT ^/* /* */", "42601", "unterminated /* comment"),
    ("SELECT '^\0'", "22021", "U+0000"),
    ("SELECT '^\ud800'", "22021", "U+D800"),
    ("^SELECT E'\\xff'", "22021", "invalid byte sequence"),
    ("SELECT ^B'12'", "42601", "invalid digit"),
    ("SELECT ?, ^$1", "42601", "cannot mix"),
    ("SELECT ^$0", "42P02", "no parameter $0"),
    ("SELECT ^$65536", "54000", "at most 65535"),
    ("SELECT a ^<$4> $5", "42601", "Write @@"),
    (HYBRID + "(^)", "42601", 'at or near ")"'),
    (HYBRID + "(a <-> b LIMIT 1,^)", "42601", 'at or near ")"'),
    (HYBRID + "(a <-> b LIMIT 1 ^c <-> d)", "42601", 'at or near "c"'),
    (HYBRID + "(a <-> b LIMIT 1 ^WHERE c)", "42601", 'at or near "WHERE"'),
    (HYBRID + "(a <-> b ^DESC LIMIT 1)", "42601", "DESC is not allowed"),
    (HYBRID + "(a <-> b LIMIT 1 ^OFFSET 1)", "42601", "after the outer LIMIT"),
    (HYBRID + "(a <-> b ^GROUP BY c)", "42601", "A branch is"),
    (HYBRID + "(a <-> b) ^DESC", "42601", "not allowed after HYBRID"),
    (HYBRID + "(a <-> b)^, id", "0A000", "only sort key"),
    ("SELECT * FROM t ORDER BY id, ^HYBRID (a)", "0A000", "only sort key"),
    ("SELECT * FROM t ORDER BY ^HYBRID (a) + 1", "42601", "whole ORDER BY"),
    ("SELECT rank() OVER (ORDER BY ^HYBRID (a))", "42601", "whole ORDER BY"),
    ("SELECT DISTINCT a FROM t ORDER BY ^HYBRID (a)", "0A000", "with DISTINCT"),
    ("SELECT a FROM t, u ORDER BY ^HYBRID (a)", "0A000", "in a subquery"),
    ("EXPLAIN SELECT a FROM t GROUP BY a ORDER BY ^HYBRID (a)", "0A000", "GROUP BY"),
    ("SELECT a FROM t GROUP BY a ^WITH (ef = 1)", "0A000", "GROUP BY"),
    ("SELECT 1 WITH (^)", "42601", "name = value"),
    ("SELECT 1 WITH (a ^1)", "42601", "name = value"),
    ("SELECT 1 WITH (a = ^)", "42601", 'at or near ")"'),
    ("SELECT 'é' WITH (a = 'é', b = 1 ^c = 2)", "42601", 'at or near "c"'),
    ("SELECT 1 WITH (a = 1) ^WITH (b = 2)", "42601", "in one WITH"),
    ("SELECT * FROM t PARTITION (p, ^)", "42601", 'at or near ")"'),
    ("SELECT * FROM t PARTITION p x ^PARTITION q", "42601", "must follow"),
    ("SELECT * FROM (SELECT 1) x ^PARTITION q", "42601", "must follow"),
]


@pytest.mark.parametrize(("marked", "sqlstate", "words"), ERRORS, ids=ascii)
def test_error(marked, sqlstate, words):
    error = refusal(marked.replace("^", ""))
    assert (error.sqlstate, error.position) == (sqlstate, marked.index("^"))
    assert words in f"{error.message} {error.hint}"


NESTINGS = {
    "brackets": lambda n: "SELECT " + "(" * n + "1" + ")" * n,
    "sum": lambda n: "SELECT " + "1+" * n + "1",
    "signs": lambda n: "SELECT " + "+" * n + "a",
    "not": lambda n: "SELECT " + "NOT " * n + "a",
    "casts": lambda n: "SELECT a" + "::int" * n,
    "subscripts": lambda n: "SELECT a" + "[1]" * n,
    "calls": lambda n: "SELECT " + "f(" * n + ")" * n,
    "subqueries": lambda n: "SELECT (" * n + "SELECT 1" + ")" * n,
    "searches": lambda n: (HYBRID + "((") * n + "SELECT 1" + "))" * n,
    "unions": lambda n: "SELECT 1" + " UNION SELECT 1" * n,
    "joins": lambda n: "SELECT FROM t" + " CROSS JOIN t" * n,
    "sum in a write": lambda n: "UPDATE t SET a = " + "1+" * n + "1",
}


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_nesting_is_limited(nest):
    assert parse(nest(MAX_DEPTH // 2 - 1))
    assert refusal(nest(50_000)).sqlstate == "54001"


def test_a_chain_is_limited_to_the_stated_depth():
    assert parse(NESTINGS["sum"](MAX_DEPTH - 1))
    assert refusal(NESTINGS["sum"](MAX_DEPTH)).sqlstate == "54001"


def test_flat_lists_are_not_nesting():
    assert len(command("SELECT WHERE " + "a OR " * 4_999 + "a").select.where.operands) == 5_000
    assert len(command("SELECT WHERE a IN (" + "'é'," * 19_999 + "1)").select.where.items) == 20_000


def test_a_run_of_comments_never_reaches_the_scanner():
    assert Tokens("1/**//* é /**/ */+2").without_comments() == "1" + " " * 16 + "+2"


def test_too_many_marks():
    assert refusal("SELECT a IN (" + "?," * 65_535 + "?)").sqlstate == "54000"


VALID = [
    "SELECT a , t . * FROM s . t x PARTITION ( p , q ) WHERE b [ 1 ] IN ( ? , 'é' ) ORDER BY HYBRID"
    " ( c <=> [1,2] WHERE d LIMIT 1 WITH ( e = 1 ) , f <?> ? ) LIMIT 2 WITH ( g = h , i = - 1 ) ;",
    "PREPARE p ( int ) AS SELECT count ( * ) , ARRAY [1,2] :: vector ( 2 ) FROM ( TABLE t ) u",
    "DECLARE c CURSOR FOR WITH w AS ( VALUES ( $1 ) ) SELECT ( SELECT 1 ) UNION SELECT {1:2}",
    "SET TIME ZONE INTERVAL '1' HOUR ; SET a = 1 , b ; INSERT INTO t PARTITION p SELECT 1",
]
WORDS = sorted({*" ".join(VALID).split(), "", "'", '"', "$$", "/*", "--", "U&", "E", "\n", "ONLY"})


@st.composite
def damaged_statements(draw):
    words = draw(st.sampled_from(VALID)).split()
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(words)))
        words[at : at + draw(st.integers(0, 3))] = [draw(st.sampled_from(WORDS))]
    return " ".join(words)


@settings(max_examples=1_500, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(exclude_categories=())) | damaged_statements())
def test_any_text_parses_or_raises_parse_error(sql):
    try:
        statements = parse(sql)
    except ParseError as error:
        assert 0 <= error.position <= len(sql)
    else:
        assert all(sql.startswith(s.text, s.position) for s in statements)
