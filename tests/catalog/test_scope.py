import pytest

from proxy.catalog.schema import DYNAMIC_FIELD, Collection, Field, Storage
from proxy.catalog.scope import Scope
from proxy.errors import SqlError
from proxy.pgtypes import INT8
from tests.support.syntax import command

NAMES = ["id", "Title", "Year", "YEAR"]


def resolve(sql, names=NAMES):
    fields = tuple(Field(name, n, INT8, Storage.INT64) for n, name in enumerate(names, 1))
    select = command(sql).select
    scope = Scope(Collection("default", "Papers", "Papers", "1", fields), select.table)
    return scope.field(select.targets[0].expression)


@pytest.mark.parametrize(
    ("sql", "name"),
    [
        ("SELECT title FROM papers", "Title"),
        ('SELECT "YEAR" FROM papers', "YEAR"),
        ("SELECT p.id FROM papers p", "id"),
        ('SELECT "default".public.papers.id FROM papers', "id"),
    ],
)
def test_a_name_finds_its_field(sql, name):
    assert resolve(sql).name == name


@pytest.mark.parametrize(
    ("sql", "state", "hint"),
    [
        ('SELECT "title" FROM papers', "42703", '"Title"'),
        ("SELECT year FROM papers", "42702", '"Year" or "YEAR"'),
        ("SELECT papers.id FROM papers p", "42P01", '"p"'),
        ("SELECT other.papers.id FROM papers", "42P01", ""),
    ],
)
def test_a_wrong_name_gets_a_caret_and_a_hint(sql, state, hint):
    with pytest.raises(SqlError) as caught:
        resolve(sql)
    assert (caught.value.sqlstate, caught.value.position) == (state, len("SELECT "))
    assert hint in (caught.value.hint or "")


def test_an_unknown_name_is_a_dynamic_key_where_those_are_on():
    assert resolve("SELECT color FROM papers", ["id", DYNAMIC_FIELD]).dynamic
