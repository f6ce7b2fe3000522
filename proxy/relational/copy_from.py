"""COPY FROM STDIN into a temporary table. The companion reads the client's data itself."""

from collections.abc import Sequence

from proxy.catalog.schema import identifier
from proxy.errors import SqlError, State
from proxy.expressions.bindings import Argument
from proxy.pgtypes import HALFVEC, SPARSEVEC, VECTOR
from proxy.relational.text import Text
from proxy.session.context import Context
from proxy.session.prepared import Formats, Prepared, Result
from sqlparse_ext.statements import Statement

_VECTORS = (VECTOR.oid, HALFVEC.oid, SPARSEVEC.oid)
_FORMAT = 5  # its place in a CopyInResponse


class CopyIntoTemporary(Prepared):
    def __init__(self, statement: Statement, table: str) -> None:
        self._table = table
        self._text = Text([(statement.text, statement.position, True)])

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        workspace, client = context.workspace, context.client
        vectors: list[str] = []
        try:
            backend = await workspace.in_transaction(changing=True)
            _, columns = await backend.describe(f"TABLE pg_temp.{identifier(self._table)}")
            with self._text.map_error_positions():
                client.send(response := await backend.begin_copy(self._text.sql))
                if response[_FORMAT]:
                    vectors = [each.name for each in columns or () if each.type_oid in _VECTORS]
                await client.flush()
                return Result(await backend.end_copy(client.copy_in()))
        except SqlError as error:
            if any((error.where or "").endswith(f", column {name}") for name in vectors):
                message = "a temporary table takes no vectors in binary COPY"
                raise SqlError(
                    State.FEATURE_NOT_SUPPORTED, message, hint="Use the text format."
                ) from None
            raise
        finally:
            await workspace.finish()
