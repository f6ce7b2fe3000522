"""Names as PostgreSQL needs them: in their true case, and dynamic keys as paths into JSON.

A key is jsonb, but where it is compared it takes the other side's type, as it does in Milvus.
Mostly the tree shows that type: a literal, a pattern, a cast, a condition. For the other keys
PostgreSQL describes the statement once with a parameter in the place of each, and the type that
it infers for the parameter is the other side's.

A BM25 column is in the catalog, but Milvus does not hand it out. Tools write `*` out from the
catalog, and need a result of that shape. So a select list that names all the other columns of a
table gets NULL for such a one. Anywhere else it is refused.
"""

from collections.abc import Iterator, Sequence

from proxy import pgtypes as pg
from proxy.catalog.binder import named_column
from proxy.catalog.schema import DYNAMIC_FIELD, identifier
from proxy.catalog.scope import Binding, Scope
from proxy.companion.quoting import literal
from proxy.expressions.coercion import NUMBERS
from proxy.expressions.trees import shape
from proxy.relational.names import Names
from proxy.relational.text import Edit, covers, name_end, type_name, without_schemas
from proxy.search.outputs import require_readable
from sqlparse_ext.expressions import Column, Constant, ConstantKind
from sqlparse_ext.statements import Item, Span, Usage

# The SQL around a key's jsonb value.
_JSONB = "{0}"
_TEXT = "({0} #>> ARRAY[]::pg_catalog.text[])"
_IF_NUMBER = "WHEN pg_catalog.jsonb_typeof({0}) = 'number' THEN {0}::pg_catalog.numeric"
_NUMBER = f"CASE {_IF_NUMBER} END"
# What is no number is neither less nor more than one, but it does differ from it.
_NUMBER_OR_OTHER = f"CASE {_IF_NUMBER} WHEN {_TEXT} IS NOT NULL THEN 'NaN' END"
_BOOLEAN = f"({_TEXT}::pg_catalog.bool)"
_TIME = f"({_TEXT}::pg_catalog.timestamptz)"
_INTEGER_TEXT = f"CASE {_IF_NUMBER}::pg_catalog.int8::pg_catalog.text ELSE {_TEXT} END"
_BY_CAST = {"json": _JSONB, "jsonb": _JSONB} | dict.fromkeys(
    ("int2", "int4", "int8"), _INTEGER_TEXT
)
_BY_TYPE = {
    pg.BOOL: _BOOLEAN,
    pg.JSONB: _JSONB,
    **dict.fromkeys((pg.DATE, pg.TIMESTAMP, pg.TIMESTAMPTZ), _TIME),
}
_NUMERALS = (ConstantKind.INTEGER, ConstantKind.DECIMAL)


class Spelling:
    def __init__(self, names: Names, unseen: Sequence[Span], parameters: int) -> None:
        """`unseen` is text that PostgreSQL does not get. `parameters` counts the statement's."""
        self._names, self._unseen, self._parameters = names, unseen, parameters
        self._forms: dict[int, str] = {}  # by the position of a key
        self._open: dict[object, list[tuple[Column, Usage]]] = {}  # the keys of each parameter
        for block in names.statement.blocks:
            for usage in block.usages:
                keys = [each for each in usage.operands if isinstance(each, Column)]
                keys = list(filter(self._is_key, keys))
                if not keys:
                    continue
                form = _evident(usage, len(keys))
                # GROUP BY and DISTINCT need the same parameters in equal expressions.
                alike = None if form else (block, usage.kind, shape(usage.operands))
                for place, key in enumerate(keys):
                    self._forms[key.position] = form or _TEXT
                    if alike:
                        self._open.setdefault((alike, place), []).append((key, usage))

    @property
    def open_keys(self) -> int:
        """How many parameters `probe` adds to the statement's."""
        return len(self._open)

    def probe(self) -> list[Edit]:
        """Edits that leave a parameter in the place of each key whose type is still open."""
        edits: list[Edit] = []
        for number, uses in enumerate(self._open.values(), self._parameters + 1):
            for key, usage in uses:
                # As the subject of CASE a parameter would be text, and before IN it could be
                # given several types.
                is_subject, words = key is usage.operands[0], usage.keywords
                if is_subject and usage.kind == "case":
                    edits += [
                        (_span(key), "true"),
                        *((each, f"WHEN ${number} =") for each in words),
                    ]
                else:
                    edits.append((_span(key), f"${number}"))
                    edits += [(each, "= COALESCE") for each in words if is_subject]
        return [*edits, *self.edits()]

    def settle(self, oids: Sequence[int]) -> None:
        """Take the types that PostgreSQL has inferred for the parameters of `probe`."""
        for uses, kind in zip(self._open.values(), map(pg.by_oid, oids), strict=True):
            for key, usage in uses:
                form = _number(usage) if kind in NUMBERS else _BY_TYPE.get(kind or pg.TEXT, _TEXT)
                self._forms[key.position] = form

    def edits(self) -> list[Edit]:
        """The edits that respell names. Raises for any name that PostgreSQL would misread."""
        names, edits = self._names, list(self._blanks())
        exempt = [*self._unseen, *(span for span, _ in edits)]
        for position, problem in sorted(names.binder.problems.items()):
            if not covers(exempt, position):
                raise problem
        for _, column, binding in names.binder.bindings():
            for stored in filter(None, map(names.stored.get, binding.owners)):
                is_missing = binding.kind == "column" and binding.name not in stored.fields
                if is_missing and not covers(exempt, column.position):
                    field = Scope(stored.collection, None).find(Column((), column.name, 0))
                    require_readable(field or stored.collection.key, column.position)
            if binding.kind == "key" or binding.name != column.name.text:
                edits.append((_span(column), self._spelt(column, binding)))
        return [*edits, *self._key_aliases(), *without_schemas(names.statement, names.stored)]

    def _is_key(self, column: Column) -> bool:
        return self._names.is_key(column) and not covers(self._unseen, column.position)

    def _spelt(self, column: Column, binding: Binding) -> str:
        tables = [identifier(each.alias) for each in binding.owners if each.alias]
        if binding.kind == "key":
            value = f"({tables[0]}.{identifier(DYNAMIC_FIELD)} -> {literal(binding.name)})"
            return self._forms.get(column.position, _JSONB).format(value)
        is_own = column.qualifiers or (len(tables) == 1 and binding.owners[0].owns(binding.name))
        return ".".join([*(tables if is_own else ()), identifier(binding.name)])

    def _key_aliases(self) -> Iterator[Edit]:
        for target in (each for block in self._names.statement.blocks for each in block.targets):
            if (column := named_column(target)) and self._is_key(column):
                yield Span(target.span.end, target.span.end), f"AS {identifier(column.name.text)}"

    def _blanks(self) -> Iterator[Edit]:
        names = self._names
        for item, stored in names.stored.items():
            # Not a field of an unknown type: NULL would stand in for the user's own data.
            unreadable = [f for f in stored.collection.fields if f.function and not f.readable]
            if not unreadable or not stored.fields.keys() <= self._listed(item):
                continue
            types = {each.name: type_name(each.type) for each in unreadable}
            for target in item.block.targets:
                column = target.expression
                if isinstance(column, Column) and names.locate(column, [item]):
                    name = names.binder.name_of(column)
                    alias = "" if target.alias else f" AS {identifier(name)}"
                    if name in types:
                        yield _span(column), f"NULL::{types[name]}{alias}"

    def _listed(self, item: Item) -> set[str]:
        """The names in its select list, also inside expressions: some tools cast what they read."""
        listed = [each.span for each in item.block.targets]
        return {
            self._names.binder.name_of(each)
            for _, each in self._names.references(item)
            if isinstance(each, Column) and covers(listed, each.position)
        }


def _evident(usage: Usage, keys: int) -> str | None:
    """The form of a usage's keys, if the tree shows it. `keys` counts them."""
    if usage.kind in ("text", "truth"):
        return _TEXT if usage.kind == "text" else _BOOLEAN
    if usage.kind == "cast":
        return _BY_CAST.get(usage.type, _TEXT)
    literals = [each.kind for each in usage.operands if isinstance(each, Constant)]
    if not (others := len(usage.operands) - keys):
        return _JSONB
    if any(each in _NUMERALS for each in literals):
        return _number(usage)
    return _TEXT if literals.count(ConstantKind.STRING) == others else None


def _number(usage: Usage) -> str:
    return _NUMBER if usage.kind == "order" else _NUMBER_OR_OTHER


def _span(column: Column) -> Span:
    return Span(column.position, name_end(column.name))
