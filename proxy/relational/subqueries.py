"""A SELECT that another route puts together, and reads as values."""

from collections.abc import AsyncGenerator, Mapping, Sequence

from proxy.companion import read_rows
from proxy.expressions.bindings import Argument
from proxy.pgtypes import TEXT, by_oid
from proxy.relational.inputs import Supply
from proxy.relational.parsing import outline_of
from proxy.relational.preparing import Relations, prepare_text
from proxy.relational.running import Relational
from proxy.relational.text import Piece, Text, edited, numbering
from proxy.session.context import Context
from proxy.session.prepared import Columns, Values
from sqlparse_ext.statements import Span, Statement


class InternalQuery:
    def __init__(self, query: Relational) -> None:
        self.parameter_oids = query.oids
        self.columns: Columns = query.columns or ()
        self.types = tuple(by_oid(each.type_oid) or TEXT for each in self.columns)
        self._query = query
        self._binary = tuple(by_oid(each.type_oid) is not None for each in self.columns)

    async def batches(
        self,
        context: Context,
        arguments: Sequence[Argument],
        rows: Supply | None = None,
        encoded: Mapping[int, bool] = {},
    ) -> AsyncGenerator[Values, None]:
        """The result, in batches that are never empty. `rows` are those of the relations.

        The columns at the places in `encoded` stay bytes: binary where it has True, else text.
        """
        formats = tuple(encoded.get(place, each) for place, each in enumerate(self._binary))
        readers = [bytes if n in encoded else kind.receive for n, kind in enumerate(self.types)]
        result = await self._query.run(context, arguments, formats, rows)
        try:
            while fetched := await result.fetch(0, formats):
                columns = zip(*read_rows(b"".join(fetched)), strict=True)
                yield [
                    [None if cell is None else read(cell) for cell in column]
                    for read, column in zip(readers, columns, strict=True)
                ]
        finally:
            await result.close()


async def prepare_subquery(
    context: Context,
    statement: Statement,
    oids: Sequence[int],
    parts: Sequence[Span | str],
    relations: Relations | None = None,
) -> InternalQuery:
    start = statement.position
    whole = Text([(statement.text, start, True)])
    # Each ? is numbered by its place in the statement, not in the spliced text.
    has_marks = statement.parameter_count and "?" in statement.text
    numbered = numbering(await outline_of(statement.text)) if has_marks else []
    pieces: list[Piece] = []
    for part in parts:
        if isinstance(part, str):
            pieces.append((part, None, False))
        else:
            span = Span(part.start - start, part.end - start)
            pieces += edited(statement.text, numbered, span).within(whole).pieces
    return InternalQuery(await prepare_text(context, Text(pieces), oids, relations))
