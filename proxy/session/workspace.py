"""A session's backend in the companion: leased when needed, and kept only while it holds something.

A query leaves no trace there. What has to last (temporary tables, cursors) is done in a transaction
that follows the session's, with a savepoint for each of its marks.
"""

from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Protocol

from proxy.companion import Backend, Space
from proxy.companion.link import lost
from proxy.companion.quoting import literal
from proxy.errors import SqlError
from proxy.session.context import Attachment, Context
from proxy.session.mirrors import Mirrors
from proxy.session.settings import PARAMETERS, is_forwarded
from proxy.session.tables import Temporaries
from proxy.session.transaction import Participant

_SAVE = "SAVEPOINT pgmilvus_query"
_RESTORE = "ROLLBACK TO pgmilvus_query; RELEASE pgmilvus_query"
_TEMPORARIES = """SELECT relname FROM pg_catalog.pg_class
WHERE relnamespace = pg_catalog.pg_my_temp_schema() AND relname !~ '^pgmilvus_'"""
_COMMITTED = -1  # the mark of a cursor that has outlived its transaction


class Arriving(Protocol):
    """A reply that has not been read to its end."""

    async def spool(self) -> None: ...

    async def close(self) -> None: ...


class Workspace(Attachment, Participant):
    commit_order = -1  # it may fail, and Milvus cannot take a write back

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.arriving: Arriving | None = None
        self.cursors: dict[str, tuple[int, bool]] = {}  # mark, and whether WITH HOLD
        self._companion = context.services.companion
        self._temporaries = context.attached(Temporaries)
        self._backend: Backend | None = None
        self._numbers = count(1)
        self._settings: Mapping[str, str] | None = None  # the backend's, if they are known
        self._ever_set: set[str] = set()
        self._marks: list[int] = []
        self._changed = False  # temporary relations, in this transaction
        self._undo = ""
        self._deferred_cleanup: list[
            str
        ] = []  # commands that wait for a transaction which has not failed

    def new_name(self, kind: str) -> str:
        return f"pgmilvus_{kind}_{next(self._numbers)}"

    async def backend(self) -> Backend:
        """The backend, ready for a request. `finish` has to follow."""
        if self.arriving:
            await self.arriving.spool()
        wanted = {k: v for k, v in self.context.settings.changed.items() if is_forwarded(k)}
        if self._backend is None:
            space = Space(self.context.account.name, self.context.database)
            self._backend = await self._companion.lease(space, self.context.user, wanted)
            self._ever_set = set(wanted)
        elif not self._backend.is_open:
            self._release()
            raise lost()
        elif self._backend.status != b"I" and not (self._marks or self._undo):
            await self._backend.execute("ROLLBACK")  # the last `finish` was itself cancelled
            self.forget_settings()
            return await self.backend()
        elif wanted != self._settings:
            self._ever_set |= wanted.keys()
            calls = (_set_config(key, wanted.get(key)) for key in self._ever_set)
            await self._backend.execute(f"SELECT {', '.join(calls)}")
        self._settings = wanted
        return self._backend

    async def for_query(self, *, staging: bool = False) -> Backend:
        """The backend, for work that `finish` undoes."""
        backend = await self.backend()
        if not self._undo and (staging or self._marks):
            await backend.execute(_SAVE if self._marks else "BEGIN")
            self._undo = _RESTORE if self._marks else "ROLLBACK"
        return backend

    async def in_transaction(self, *, changing: bool = False) -> Backend:
        """The backend, for work that lasts if the session's transaction does."""
        backend, transaction = await self.backend(), self.context.transaction
        transaction.enlist(self)
        self._changed |= changing
        if self._marks[-1:] != [transaction.mark]:
            begin = "" if self._marks else "BEGIN;"
            await backend.execute(f"{begin} SAVEPOINT pgmilvus_mark_{transaction.mark}")
            self._marks.append(transaction.mark)
        return backend

    def discard_later(self, command: str) -> None:
        self._deferred_cleanup.append(command)

    def forget_settings(self) -> None:
        self._settings = None

    async def finish(self) -> None:
        """End a piece of work, whatever became of it."""
        backend, undo, self._undo, self.arriving = self._backend, self._undo, "", None
        if backend is None:
            return
        backend.on_notice = None
        if self._holds_something():
            await backend.cancel()
            with suppress(SqlError):  # only if the backend is lost, which is seen to below
                if undo:
                    await backend.execute(undo)
                if self._deferred_cleanup and backend.status != b"E":
                    await backend.execute(";".join(self._deferred_cleanup))
                    self._deferred_cleanup.clear()
        if not (backend.is_open and self._holds_something()):
            self._release()

    async def list_temporaries(self) -> None:
        rows = await (await self.backend()).rows(_TEMPORARIES)
        self._temporaries.names = frozenset(str(name) for [name] in rows)
        self._temporaries.version = object() if rows else None

    async def close_cursor(self, name: str, tables: list[str]) -> None:
        if self.cursors.pop(name, None):
            # A rollback may have taken it by the time that this can run.
            self.discard_later(f"SELECT pg_catalog.pgmilvus_close({literal(name)})")
            self._deferred_cleanup += [f"DROP TABLE IF EXISTS {each}" for each in tables]
            if not self.arriving:
                await self.finish()

    async def commit(self) -> None:
        if self._marks:
            held = {name: (_COMMITTED, True) for name, (_, hold) in self.cursors.items() if hold}
            await self._end("COMMIT", 0, held)

    async def roll_back(self, mark: int) -> None:
        undone = [each for each in self._marks if each >= mark]
        if undone:
            savepoint = f"pgmilvus_mark_{undone[0]}"
            command = f"ROLLBACK TO {savepoint}; RELEASE {savepoint}" if mark else "ROLLBACK"
            kept = {name: state for name, state in self.cursors.items() if state[0] < mark}
            with suppress(SqlError):  # the backend is lost, and all that there was to undo
                await self._end(command, mark, kept)

    async def close(self) -> None:
        self.arriving = None
        self._release()

    async def _end(self, command: str, mark: int, cursors: dict[str, tuple[int, bool]]) -> None:
        if self.arriving:  # its portal outlives a savepoint, but not the transaction
            await (self.arriving.spool() if mark else self.arriving.close())
        if (backend := self._backend) is None:
            return
        try:
            self._marks = [each for each in self._marks if each < mark]
            if mark and not self._marks:
                command = "ROLLBACK"
            self.cursors = {name: at for name, at in self.cursors.items() if at[0] == _COMMITTED}
            await backend.execute(command)
            self.cursors = cursors
            self.forget_settings()
            if self._changed:
                await self.list_temporaries()
        except SqlError:
            if backend.is_open:  # COMMIT has failed, and rolled back
                await self.list_temporaries()
            raise
        finally:
            self._changed &= bool(self._marks)
            await self.finish()

    def _holds_something(self) -> bool:
        return bool(self._changed or self.cursors or self._temporaries.names)

    def _release(self) -> None:
        if self._backend:
            self._companion.release(self._backend)
        self._backend, self._changed, self._undo = None, False, ""
        self._marks, self._deferred_cleanup, self.cursors = [], [], {}
        self._temporaries.names, self._temporaries.version = frozenset(), None


async def discard_temporary(context: Context) -> None:
    if context.attached(Temporaries).names:
        workspace = context.attached(Workspace)
        try:
            await (await workspace.in_transaction(changing=True)).execute("DISCARD TEMP")
            await workspace.list_temporaries()
        finally:
            await workspace.finish()


async def ask(context: Context, expression: str) -> str | None:
    """The value of an expression of our own, as text. What it sets does not last."""
    await Mirrors(context).include([])
    workspace = context.attached(Workspace)
    try:
        [[value]] = await (await workspace.for_query()).rows(f"SELECT {expression}")
    except SqlError as error:
        error.position = None
        raise
    finally:
        await workspace.finish()
    return value


def _set_config(key: str, value: str | None) -> str:
    if value is None and key not in PARAMETERS:
        text = f"(SELECT boot_val FROM pg_catalog.pg_settings WHERE name = {literal(key)})"
        return f"pg_catalog.set_config({literal(key)}, coalesce({text}, ''), false)"
    text = literal(PARAMETERS[key].default if value is None else value)
    return f"pg_catalog.set_config({literal(key)}, {text}, false)"
