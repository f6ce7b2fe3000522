"""Keeps the companion's catalog in step with Milvus, and previews uncommitted definitions in it."""

import asyncio
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from proxy.catalog.schema import Collection, identifier
from proxy.catalog.views import columns_of
from proxy.companion import relations
from proxy.companion.backend import Backend
from proxy.companion.quoting import clip, literal
from proxy.companion.relations import Relation
from proxy.companion.server import HOME_DATABASE, Server
from proxy.errors import SqlError, State

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Database:
    # What was last asked for, unless some of it has to be tried again.
    source: tuple[list[Collection], dict[str, int]] | None = None
    relations: dict[str, Relation] = field(default_factory=dict)
    oids: dict[str, int] = field(default_factory=dict)


class Mirror:
    def __init__(self, server: Server) -> None:
        self.server = server
        self._generation = 1
        self._databases = {HOME_DATABASE: _Database()}
        self._types: dict[tuple[int, int], str] = {}
        self._lock = asyncio.Lock()

    @property
    def is_lost(self) -> bool:
        """Whether the server had to be made anew, and nothing has been mirrored since."""
        return self.server.generation > self._generation

    def table_oid(self, database: str, name: str) -> int:
        state = self._databases.get(database)
        return state.oids.get(name, 0) if state else 0

    async def set_databases(self, names: Iterable[str]) -> None:
        wanted = {HOME_DATABASE, *names}
        if self.is_lost or wanted != self._databases.keys():
            await asyncio.shield(self._set_databases(wanted))

    async def set_collections(
        self, database: str, collections: Sequence[Collection], rows: Mapping[str, int]
    ) -> None:
        source = (list(collections), dict(rows))
        state = self._databases.get(database)
        if self.is_lost or state is None or state.source != source:
            # Shielded, or a cancelled statement could leave a change made but not noted.
            await asyncio.shield(self._set_collections(database, *source))

    async def preview(self, database: str, collections: list[Collection], backend: Backend) -> None:
        async with self.server.admin(database) as admin:
            await self._name_types(admin, collections)
            wanted = await asyncio.to_thread(relations.design, collections, self._types)
            async with self._lock:
                present = dict(self._databases.get(database, _Database()).relations)
            if script := ";".join(_changes(present, wanted)):
                await _run_preview(admin, backend, script)

    async def _forget_if_lost(self) -> None:
        await self.server.wait_until_up()
        if self.is_lost:
            self._generation = self.server.generation
            self._databases = {HOME_DATABASE: _Database()}

    async def _set_databases(self, wanted: set[str]) -> None:
        async with self._lock:
            await self._forget_if_lost()
            for name in self._databases.keys() - wanted:
                async with self.server.admin() as admin:
                    await admin.execute(f"DROP DATABASE IF EXISTS {identifier(name)} (FORCE)")
                del self._databases[name]
            for name in sorted(wanted - self._databases.keys()):
                if not self._clashes(name):
                    await self._create(name)

    def _clashes(self, name: str) -> bool:
        return clip(name) in map(clip, self._databases)

    async def _create(self, name: str) -> _Database:
        if self._clashes(name):
            raise SqlError(
                State.NAME_TOO_LONG,
                f'the first 63 bytes of database "{name}" are those of another',
            )
        await self.server.create_database(name)
        return self._databases.setdefault(name, _Database())

    async def _set_collections(
        self, database: str, collections: list[Collection], rows: dict[str, int]
    ) -> None:
        async with self._lock:
            await self._forget_if_lost()
            state = self._databases.get(database) or await self._create(database)
            if state.source == (collections, rows):
                return
            state.source = None
            async with self.server.admin(database) as admin:
                await admin.execute("SET lock_timeout = '200ms'")
                await self._name_types(admin, collections)
                wanted = await asyncio.to_thread(relations.design, collections, self._types)
                if await _apply(admin, state, wanted, rows):
                    state.source = (collections, rows)

    async def _name_types(self, admin: Backend, collections: Sequence[Collection]) -> None:
        used = {(c.type_oid, c.modifier) for each in collections for c in columns_of(each)}
        for oid, modifier in used - self._types.keys():
            [[name]] = await admin.rows(f"SELECT format_type({oid:d}, {modifier:d})")
            self._types[oid, modifier] = str(name)


async def _apply(
    admin: Backend, state: _Database, wanted: Mapping[str, Relation], rows: Mapping[str, int]
) -> bool:
    """Make each change in a transaction of its own. False if a lock held one of them up."""
    complete = True
    for name, relation in _steps(state.relations, wanted):
        try:
            await _apply_one(admin, state, name, relation, rows.get(name, -1))
        except SqlError as error:
            if not admin.is_open:
                raise
            state.oids.pop(name, None)  # no statement is to take its types from there
            log.warning("Collection %r is not up to date in the catalog: %s", name, error)
            complete &= error.sqlstate != State.LOCK_NOT_AVAILABLE
    estimates = [
        relations.mark_empty(each, rows.get(name, -1))
        for name, each in state.relations.items()
        if not each.query
    ]
    await admin.execute(";".join(estimates))
    return complete


def _steps(
    present: Mapping[str, Relation], wanted: Mapping[str, Relation]
) -> Iterable[tuple[str, Relation | None]]:
    """What to make of each name: first whatever frees a name, and views after their tables."""
    for name, old in list(present.items()):
        new = wanted.get(name)
        if new is None or new.name != old.name:
            yield name, None
        elif not set(old.indexes) <= set(new.indexes):
            yield name, replace(old, indexes=tuple(i for i in old.indexes if i in new.indexes))
    for name, new in sorted(wanted.items(), key=lambda pair: pair[1].kind):
        if present.get(name) != new:
            yield name, new


async def _apply_one(
    admin: Backend, state: _Database, name: str, new: Relation | None, rows: int
) -> None:
    old = state.relations.get(name)
    kept = old if old and new and relations.can_become(old, new) else None
    views = [] if kept or not old else _views_of(old, state.relations)
    steps = [relations.drop(state.relations[view]) for view in views]
    if old and not kept:
        steps.append(relations.drop(old))
    elif new and not old:
        steps.append(relations.drop(new))  # made, perhaps, just as the server died
    if new and not kept:
        await admin.execute(relations.draft(new))
        steps += relations.publish(new, relations.usual_oid(name))
    if new:
        steps += relations.change(kept, new)
        steps += [] if new.query else [relations.mark_empty(new, rows)]
        steps.append(f"SELECT {literal(new.path)}::regclass::oid")
    found = await admin.rows(";".join(steps))
    for gone in (name, *views):
        state.relations.pop(gone, None)
        state.oids.pop(gone, None)
    if new:
        state.relations[name], state.oids[name] = new, int(str(found[0][0]))


def _views_of(table: Relation, present: Mapping[str, Relation]) -> list[str]:
    return [name for name, each in present.items() if (each.query or "").endswith(table.path)]


_SCRIPTS = "information_schema.pgmilvus_previews"


async def _run_preview(admin: Backend, backend: Backend, script: str) -> None:
    """Change the mirrors in the backend's open transaction, which has to be rolled back."""
    [[pid]] = await backend.rows("SELECT pg_catalog.pg_backend_pid()")
    forget = f"DELETE FROM {_SCRIPTS} WHERE pid = {int(str(pid))}"
    try:
        await admin.execute(f"{forget}; INSERT INTO {_SCRIPTS} VALUES ({pid}, {literal(script)})")
        await backend.execute("CALL pg_catalog.pgmilvus_preview()")
    finally:
        await admin.execute(forget)


def _changes(present: Mapping[str, Relation], wanted: Mapping[str, Relation]) -> Iterator[str]:
    gone = {name: old for name, old in present.items() if wanted.get(name) != old}
    paths = tuple(each.path for each in gone.values())
    yield from map(relations.drop, gone.values())
    for name, new in sorted(wanted.items(), key=lambda pair: pair[1].kind):
        if present.get(name) != new or (new.query or "").endswith(paths):  # or an alias of one
            yield relations.drop(new)  # it may have been mirrored meanwhile
            yield relations.draft(new)
            yield from relations.publish(new, relations.usual_oid(name), is_preview=True)
            yield from relations.change(None, new)
            yield from [] if new.query else [relations.mark_empty(new, -1)]
