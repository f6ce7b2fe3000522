"""Statements about the session itself. The proxy answers them without asking Milvus."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from proxy.companion.quoting import literal
from proxy.errors import SqlError, State
from proxy.expressions.bindings import Argument
from proxy.pgtypes import TEXT
from proxy.session.context import Context
from proxy.session.cursors import prepare_declare, prepare_fetch
from proxy.session.mirrors import ask
from proxy.session.prepared import Columns, Formats, Prepared, Result, Rows, Values
from proxy.session.prepared_statements import prepare_execute, prepare_prepare
from proxy.session.session import Session
from proxy.session.settings import PARAMETERS, is_own
from proxy.session.transaction import Status
from proxy.wire.backend import ResultColumn
from sqlparse_ext import statements as sql

Action = Callable[[Session, Any], Awaitable[str]]  # gives the command tag
Route = Callable[[Session, sql.Statement, Any, tuple[int, ...]], Awaitable[Prepared]]


class _Acting(Prepared):
    def __init__(self, session: Session, command: sql.Command, oids: tuple[int, ...]) -> None:
        self.parameter_oids = oids
        self._session = session
        self._command = command

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        return Result(await _ACTIONS[type(self._command)](self._session, self._command))


class _Showing(Prepared):
    def __init__(self, name: str, oids: tuple[int, ...]) -> None:
        self.parameter_oids = oids
        self._name = name
        titles = ("name", "setting", "description") if name == "all" else (_title(name),)
        self.columns: Columns = tuple(ResultColumn(title, TEXT.oid) for title in titles)

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        values: Values
        if self._name == "all":
            names = [_title(key) for key in sorted(PARAMETERS)]
            values = [names, [context.settings[name] for name in names], [""] * len(names)]
        elif _knows(context, self._name):
            values = [[context.settings[self._name]]]
        else:
            values = [[await ask(context, f"pg_catalog.current_setting({literal(self._name)})")]]
        return Rows(context, self.columns, [TEXT] * len(values), values, tag="SHOW")


async def _prepare_action(
    session: Session, statement: sql.Statement, command: sql.Command, oids: tuple[int, ...]
) -> Prepared:
    return _Acting(session, command, oids)


async def _prepare_show(
    session: Session, statement: sql.Statement, command: sql.Show, oids: tuple[int, ...]
) -> Prepared:
    return _Showing(command.name, oids)


def _title(name: str) -> str:
    return PARAMETERS[name].name if name in PARAMETERS else name


def _knows(context: Context, name: str) -> bool:
    return is_own(name) or bool(context.services.companion.unavailable)


async def _set(session: Session, command: sql.Set) -> str:
    for name, values in command.assignments:
        text = None if values is None else ", ".join(values)
        if text is not None and not _knows(session.context, name):
            trial = f"pg_catalog.set_config({literal(name)}, {literal(text)}, true)"
            text = await ask(session.context, trial)
        _assign(session.context, name, text, local=command.local)
    return command.tag


def _assign(context: Context, name: str, text: str | None, *, local: bool = False) -> None:
    context.settings.set(name, text, local=local)
    if name.endswith("transaction_isolation") and context.settings[name] == "repeatable read":
        _warn(
            context, State.WARNING, "Milvus has no snapshots: each statement sees the latest data"
        )


async def _reset_all(session: Session, command: sql.ResetAll) -> str:
    session.context.settings.reset_all()
    return "RESET"


async def _begin(session: Session, command: sql.Begin) -> str:
    context = session.context
    if context.transaction.in_block:
        _warn(context, State.ACTIVE_SQL_TRANSACTION, "there is already a transaction in progress")
    for name, text in command.settings:
        _assign(context, name, text)
    context.transaction.begin()
    return command.tag


async def _end(session: Session, command: sql.End) -> str:
    context, transaction = session.context, session.context.transaction
    if command.chain:
        _require_block(context, "AND CHAIN")
    elif not transaction.in_block:
        _warn(context, State.NO_ACTIVE_SQL_TRANSACTION, "there is no transaction in progress")
    modes = context.settings.transaction_modes() if command.chain else {}
    commit = command.commit and transaction.status is not Status.FAILED
    await (transaction.commit() if commit else transaction.roll_back())
    if command.chain:
        await _begin(session, sql.Begin(tuple(modes.items()), "BEGIN"))
    return "COMMIT" if commit else "ROLLBACK"


async def _savepoint(session: Session, command: sql.Savepoint) -> str:
    tag = {"define": "SAVEPOINT", "release": "RELEASE", "rollback": "ROLLBACK"}[command.action]
    _require_block(session.context, "a savepoint")
    transaction = session.context.transaction
    if command.action == "define":
        transaction.define_savepoint(command.name)
    elif command.action == "release":
        transaction.release_savepoint(command.name)
    else:
        await transaction.roll_back_to(command.name)
    return tag


async def _discard(session: Session, command: sql.Discard) -> str:
    context = session.context
    if command.target == "ALL":
        if context.transaction.in_block:
            raise SqlError(
                State.ACTIVE_SQL_TRANSACTION, "DISCARD ALL cannot run inside a transaction block"
            )
        await session.portals.clear()
        await context.transaction.commit()
        context.workspace.close()
        session.statements.clear()
        context.settings.reset_all()
    elif command.target == "TEMP":
        await context.workspace.discard_temporaries()
    return f"DISCARD {command.target}"


async def _deallocate(session: Session, command: sql.Deallocate) -> str:
    if command.name is None:
        session.statements.clear()
        return "DEALLOCATE ALL"
    session.statements.remove(command.name)
    return "DEALLOCATE"


async def _close(session: Session, command: sql.Close) -> str:
    if command.name is None:
        await session.portals.clear()
        return "CLOSE CURSOR ALL"
    await session.portals.remove(command.name)
    return "CLOSE CURSOR"


async def _unlisten(session: Session, command: sql.Unlisten) -> str:
    return "UNLISTEN"  # nobody can be listening, as there is no LISTEN


def _require_block(context: Context, what: str) -> None:
    if not context.transaction.in_block:
        raise SqlError(
            State.NO_ACTIVE_SQL_TRANSACTION, f"{what} can only be used in transaction blocks"
        )


def _warn(context: Context, state: State, message: str) -> None:
    context.report(SqlError(state, message))


_ACTIONS: dict[type[sql.Command], Action] = {
    sql.Set: _set,
    sql.ResetAll: _reset_all,
    sql.Begin: _begin,
    sql.End: _end,
    sql.Savepoint: _savepoint,
    sql.Discard: _discard,
    sql.Deallocate: _deallocate,
    sql.Close: _close,
    sql.Unlisten: _unlisten,
}
SESSION_ROUTES: dict[type[sql.Command], Route] = {
    **dict.fromkeys(_ACTIONS, _prepare_action),
    sql.Show: _prepare_show,
    sql.Declare: prepare_declare,
    sql.Fetch: prepare_fetch,
    sql.Prepare: prepare_prepare,
    sql.Execute: prepare_execute,
}
