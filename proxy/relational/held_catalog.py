"""A query of the catalog sees the definitions that its transaction holds."""

import re

from proxy.catalog.schema import Collection
from proxy.errors import SqlError, State
from proxy.session.context import Context
from proxy.session.mirrors import Mirrors

# Any way to a table's definition has one of these words. One too many only costs time.
_CATALOG = re.compile(r"\bpg_|information_schema|reg(class|type)|_description|_privilege", re.I)


def _held(context: Context, sql: str) -> dict[str, Collection | None]:
    held = {
        name: table for step in context.write_buffer.steps for name, table in step.leaves.items()
    }
    path = context.settings["search_path"]
    return held if held and _CATALOG.search(f"{sql} {path}") else {}


async def show_held(context: Context, sql: str) -> bool:
    """Until `finish`. If True, other sessions may wait for that, so it must not be put off."""
    if held := _held(context, sql):
        mirrors = Mirrors(context)
        await mirrors.refresh()
        await mirrors.preview(await context.workspace.for_query(staging=True), held)
    return bool(held)


def refuse_held(context: Context, sql: str) -> None:
    """For work that the companion keeps, as it would keep the definitions with it."""
    if _held(context, sql.replace("pg_temp", "")):
        raise SqlError(
            State.FEATURE_NOT_SUPPORTED,
            "a cursor or a temporary table cannot read the catalog past uncommitted definitions",
            hint="Commit first, or use a plain SELECT.",
        )
