"""A view in FROM is its query, as a subquery."""

from collections.abc import Iterator, Mapping

from proxy.catalog.schema import Collection, identifier
from proxy.catalog.scope import SCHEMA
from proxy.catalog.views import ViewColumn, columns_of, is_view, view_of
from proxy.errors import SqlError, State
from proxy.relational.parsing import outline_of
from proxy.relational.text import Edit, Piece, Text, edited
from proxy.session.context import Context
from proxy.session.tables import find_collection, is_on_path, is_temporary
from sqlparse_ext.outline import Item, Outline
from sqlparse_ext.statements import Span, Table

MAX_DEPTH = 16
MAX_USES = 256
MAX_LENGTH = 1 << 20  # of all the views of a statement, written out

_Columns = tuple[ViewColumn, ...]


class Expansion:
    """Writes out the views of one statement."""

    def __init__(self, context: Context, hidden: Mapping[str, object]) -> None:
        self.views: list[Collection] = []
        self.fields: dict[int, set[str]] = {}  # all that a view knows of the table at a position
        self._context, self._hidden = context, hidden
        self._pieces: list[Piece] = []
        self._length = self._added = 0
        self._inside: list[Collection] = []
        self._map_error_positions: int | None = None  # where the statement names the outermost view

    async def expand(self, outline: Outline) -> Text | None:
        """None if it has no views."""
        await self._write_query(outline)
        return Text(self._pieces) if self.views else None

    async def _write_query(self, outline: Outline) -> None:
        tables = {item: item.table for item in outline.items() if item.table}
        found = {item: await self._find(table) for item, table in tables.items()}
        views = [item for item, each in found.items() if each and is_view(each)]
        if not (views or self._inside):
            return
        edits, at = list(_respelt(outline, views)), 0
        for item, table in sorted(tables.items(), key=lambda pair: pair[1].span):
            if collection := found[item]:
                known = self._known_columns(collection)
                stop = table.span.start if item in views else table.position
                self._copy(edited(outline.text, edits, Span(at, stop)))
                at = table.span.end if item in views else stop
                if item in views:
                    await self._write_view(item, table, collection, known)
                elif self._inside:
                    self.fields[self._length] = {each.name for each in known}
        self._copy(edited(outline.text, edits, Span(at, len(outline.text))))

    async def _find(self, table: Table) -> Collection | None:
        context, name = self._context, table.name.text
        if await is_temporary(context, table) or not is_on_path(context, table):
            return None
        if not table.qualifiers and (name in self._hidden or name.startswith("pg_")):
            return None
        found = await find_collection(context, table)
        if self._inside and not found and name in view_of(self._inside[-1]).reads:
            raise self._broken(State.UNDEFINED_TABLE, f'"{name}", which no longer exists')
        return found

    def _known_columns(self, collection: Collection) -> _Columns:
        """Those that it had when the view around it was made: a * does not grow."""
        present = columns_of(collection)
        if not self._inside:
            return present
        known = view_of(self._inside[-1]).reads.get(collection.name)
        names = {each.name for each in known or ()}
        if known is None or tuple(each for each in present if each.name in names) != known:
            problem = f'"{collection.name}", which has other columns now'
            raise self._broken(State.OBJECT_NOT_IN_PREREQUISITE_STATE, problem)
        return known

    async def _write_view(
        self, item: Item, table: Table, collection: Collection, known: _Columns
    ) -> None:
        if not self._inside:
            self._map_error_positions = table.position
        view = view_of(collection)
        self.views.append(collection)
        self._added += len(view.query)
        self._check(item, table, collection)
        names = [each.name for each in view.columns]
        narrowed = len(known) < len(names)
        listed = ", ".join(identifier(each.name) for each in known)
        self._add(f" (SELECT {listed} FROM (" if narrowed else " (")
        self._inside.append(collection)
        try:
            await self._write_query(await outline_of(view.query))
        except SqlError as error:
            error.position = self._map_error_positions
            raise
        self._inside.pop()
        renamed = names if view.renames else []
        if narrowed:
            self._add(f"\n) AS {_alias(collection.name, renamed)}")
            renamed = []
        aliases = [*item.column_aliases, *renamed[len(item.column_aliases) :]]
        self._add(f"\n) AS {_alias(item.alias, aliases)} ")

    def _check(self, item: Item, table: Table, collection: Collection) -> None:
        select, name = item.block.select, collection.name
        if name in (each.name for each in self._inside):
            state, problem = (
                State.INVALID_OBJECT_DEFINITION,
                f'infinite recursion detected in view "{name}"',
            )
        elif len(self._inside) >= MAX_DEPTH:
            state, problem = State.STATEMENT_TOO_COMPLEX, f"views nest at most {MAX_DEPTH} deep"
        elif len(self.views) > MAX_USES or self._added > MAX_LENGTH:
            state, problem = State.STATEMENT_TOO_COMPLEX, "the statement reads too many views"
        elif select and (select.hybrid or select.options):
            state = State.WRONG_OBJECT_TYPE
            problem = f'"{name}" is a view, and only a collection can be searched'
        elif item.obstacle or table.partitions:
            state = State.FEATURE_NOT_SUPPORTED
            problem = f"{item.obstacle or 'PARTITION'} is not supported on a view"
        else:
            return
        raise SqlError(state, problem, position=self._map_error_positions)

    def _broken(self, state: State, what: str) -> SqlError:
        return SqlError(
            state,
            f'view "{self._inside[-1].name}" reads {what}',
            hint="Replace the view, or drop it.",
        )

    def _copy(self, text: Text) -> None:
        if self._inside:
            self._add(text.sql)
        else:
            self._pieces += text.pieces
            self._length += len(text.sql)

    def _add(self, sql: str) -> None:
        self._pieces.append((sql, self._map_error_positions, False))
        self._length += len(sql)


def _alias(name: str, columns: list[str]) -> str:
    return identifier(name) + (f" ({', '.join(map(identifier, columns))})" if columns else "")


def _respelt(outline: Outline, views: list[Item]) -> Iterator[Edit]:
    """What only a table's name allows: `TABLE name`, and `public.name.column`."""
    yield from (each for each in outline.stand_ins if each[1] == "SELECT * FROM")
    unaliased = {item.alias for item in views if item.table and not item.table.alias}
    for reference in (each for block in outline.blocks for each in block.references):
        path = [each.text for each in reference.qualifiers]
        if path[-2:-1] == [SCHEMA] and path[-1] in unaliased:
            yield Span(reference.position, reference.qualifiers[-1].position), ""
