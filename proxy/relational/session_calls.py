"""Calls about the session, which the companion knows nothing of. See session.sql."""

from datetime import UTC, datetime, timedelta

import orjson

from proxy.catalog.schema import identifier
from proxy.companion.quoting import literal
from proxy.errors import SqlError, State
from proxy.relational.session_views import session_views
from proxy.relational.text import Edit
from proxy.session.context import Context
from proxy.session.sequences import set_value
from proxy.session.session_functions import FUNCTIONS, version_text
from proxy.session.settings import PARAMETERS, is_forwarded
from sqlparse_ext.outline import Function, Outline
from sqlparse_ext.statements import Span

_EFFECT = "PM000"
_EPOCH = datetime.fromtimestamp(0, UTC)
# What each function has to be told.
_FACTS = {
    "current_query": "query",
    "current_setting": "settings",
    "now": "now",
    "pg_backend_pid": "pid",
    "pg_cancel_backend": "pids",
    "pg_terminate_backend": "pids",
    "set_config": "settings",
    "transaction_timestamp": "now",
    "version": "version",
}
_KEYWORDS = {
    "current_timestamp": "timestamptz",
    "current_date": "date",
    "localtimestamp": "timestamp",
}
_LEVELS = {"NOTICE": "notice", "INFO": "notice", "WARNING": "warning"}


def check_calls(outline: Outline) -> None:
    for call in outline.calls:
        if call.name.startswith(("pg_advisory_lock", "pg_advisory_xact", "pg_try_advisory")):
            raise SqlError(
                State.FEATURE_NOT_SUPPORTED,
                "advisory locks are not supported",
                position=call.span.start,
                detail="They would not reach the other proxies in front of this Milvus.",
            )


async def session_edits(context: Context, outline: Outline) -> list[Edit]:
    edits = await session_views(context, outline)
    for call in outline.calls:
        if call.name in _FACTS or call.name in _KEYWORDS:
            fact = _FACTS.get(call.name, "now")
            session = literal(orjson.dumps({fact: await _fact(context, fact)}).decode())
            edits.append(_told(call, f"{session}::pg_catalog.jsonb"))
    return edits


class Listener:
    """Passes the companion's notices on, and keeps what the functions ask to have done."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._effects: dict[str, None] = {}  # each once, in the order of their last call

    def __call__(self, notice: SqlError, severity: str) -> None:
        if notice.sqlstate == _EFFECT:
            self._effects.pop(notice.message, None)
            self._effects[notice.message] = None
        elif severity in _LEVELS:
            notice.position = None
            self._context.report(notice, _LEVELS[severity])

    async def act(self) -> None:
        for name, *arguments in map(orjson.loads, self._effects):
            self._context.workspace.forget_settings()
            call = set_value if name == "setval" else FUNCTIONS[name].call
            await call(self._context, *arguments)


def _told(call: Function, session: str) -> Edit:
    if kind := _KEYWORDS.get(call.name):
        name = f"AS {identifier(call.name)}"
        value = f"(SELECT pg_catalog.now({session})::{kind} {name})"
        return call.span, value if call.has_alias else f"{value} {name}"
    if call.arguments:
        return Span(call.arguments[0].start, call.arguments[0].start), f"{session},"
    return Span(call.span.end - 1, call.span.end - 1), session


async def _fact(context: Context, name: str) -> object:
    match name:
        case "pid":
            return context.pid
        case "now":
            return (context.transaction.now - _EPOCH) // timedelta(microseconds=1)
        case "version":
            return version_text(context)
        case "query":
            peers = await context.services.peers.activity(context.user)
            return next(each.query for each in peers if each.pid == context.pid)
        case "pids":
            return [each.pid for each in await context.services.peers.activity(context.user)]
    return {key: context.settings[key] for key in PARAMETERS if not is_forwarded(key)}
