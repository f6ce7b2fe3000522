"""The views that read a relation. They keep it from being dropped or renamed, or go with it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from proxy.catalog.schema import Collection
from proxy.catalog.views import is_view, view_of
from proxy.ddl.steps import Drop
from proxy.errors import SqlError, State
from proxy.session.context import Context

USE_CASCADE = "Use DROP ... CASCADE to drop the dependent objects too."
_CALLS_AT_ONCE = 8
_UNREADABLE = (State.INSUFFICIENT_PRIVILEGE, State.FEATURE_NOT_SUPPORTED)


async def drop_readers(context: Context, kinds: dict[str, str], cascade: bool) -> None:
    """Drop the views that read these relations, or refuse. `kinds` has each relation's noun."""
    if not cascade:
        await require_unread(context, "drop", kinds, USE_CASCADE)
    elif readers := await _readers(context, kinds):
        lines = [f"drop cascades to view {name}" for name in readers]
        notice = SqlError(State.SUCCESSFUL_COMPLETION, lines[0])
        if len(lines) > 1:
            notice.message = f"drop cascades to {len(lines)} other objects"
            notice.detail = "\n".join(lines)
        context.report(notice, "notice")
        for name in readers:
            context.write_buffer.hold(Drop(context, name, []))


async def require_unread(context: Context, verb: str, kinds: dict[str, str], hint: str) -> None:
    if readers := await _readers(context, kinds):
        needed = next(iter(readers.values()))
        lines = (
            f"view {name} depends on {kinds.get(read, 'view')} {read}"
            for name, read in readers.items()
        )
        raise SqlError(
            State.DEPENDENT_OBJECTS_STILL_EXIST,
            f"cannot {verb} {kinds[needed]} {needed} because other objects depend on it",
            detail="\n".join(lines),
            hint=hint,
        )


async def _readers(context: Context, names: dict[str, str]) -> dict[str, str]:
    """The views that depend on these relations, directly or not, each with what it reads."""
    views = await _all_views(context) if names else {}
    readers: dict[str, str] = {}
    waiting = list(names)
    for needed in waiting:
        for name, reads in views.items():
            if needed in reads and name not in readers and name not in names:
                readers[name] = needed
                waiting.append(name)
    return readers


async def _all_views(context: Context) -> dict[str, Sequence[str]]:
    """The relations that each view reads. Views that this user cannot open are left out."""
    names, views = iter(await context.collection_names()), dict[str, Sequence[str]]()
    while some := list(islice(names, _CALLS_AT_ONCE)):
        for found in await asyncio.gather(*(_fresh_view(context, name) for name in some)):
            if found and is_view(found) and found.name == found.real_name:
                with suppress(SqlError):
                    views[found.name] = list(view_of(found).reads)
    return views


async def _fresh_view(context: Context, name: str) -> Collection | None:
    try:
        found = await context.collection(name)
        if found and is_view(found):  # another proxy may just have replaced it
            context.engine.forget(context.database, name)
            return await context.collection(name)
    except SqlError as error:
        if error.sqlstate not in _UNREADABLE:
            raise
    return None
