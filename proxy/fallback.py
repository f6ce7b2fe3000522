"""A native read that the companion answers after all, if Milvus declines its condition."""

from collections.abc import Sequence
from contextlib import suppress

from proxy import relational
from proxy.errors import SqlError, is_declined
from proxy.expressions.bindings import Argument
from proxy.relational.running import is_alike
from proxy.session.context import Context
from proxy.session.prepared import Formats, Prepared, Result
from sqlparse_ext.statements import Statement


class WithFallback(Prepared):
    """It may take a parameter's value, or the stored rows, to show that."""

    def __init__(self, native: Prepared, statement: Statement) -> None:
        self.parameter_oids, self.columns = native.parameter_oids, native.columns
        self.native, self._statement = native, statement

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        try:
            return await self.native.run(context, arguments, formats)
        except SqlError as error:
            if not is_declined(error):
                raise
            return await (await self._relational(context, error)).run(context, arguments, formats)

    async def _relational(self, context: Context, error: SqlError) -> Prepared:
        with suppress(SqlError):
            prepared = await relational.prepare(context, self._statement, self.parameter_oids)
            if is_alike(self, prepared):
                return prepared
        raise error
