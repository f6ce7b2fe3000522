"""pg_stat_activity and pg_cursors. Only the proxy knows their rows."""

from collections.abc import Iterable

import orjson

from proxy.catalog.schema import identifier
from proxy.companion.quoting import literal
from proxy.relational.text import Edit
from proxy.session.context import Context
from proxy.session.state import Activity
from sqlparse_ext.outline import Outline
from sqlparse_ext.statements import Declare, Table


async def session_views(context: Context, outline: Outline) -> list[Edit]:
    edits = []
    for item in outline.items():
        if (table := item.table) is None:
            continue
        if table.name.text == "pg_stat_activity":
            rows = map(_activity_row, await context.services.peers.activity(context.user))
            edits.append(_filled(table, item.alias, rows))
        elif table.name.text == "pg_cursors" and not item.column_aliases:
            rows = map(_cursor_row, context.open_cursors())
            edits.append(_filled(table, item.alias, rows))
    return edits


def _filled(view: Table, alias: str, rows: Iterable[dict[str, object]]) -> Edit:
    arguments = f"NULL::pg_catalog.{view.name.text}, {literal(orjson.dumps(list(rows)).decode())}"
    return view.span, f"pg_catalog.jsonb_populate_recordset({arguments}) AS {identifier(alias)}"


def _activity_row(peer: Activity) -> dict[str, object]:
    return {
        "pid": peer.pid,
        "datname": peer.database,
        "usename": peer.user,
        "application_name": peer.application,
        "client_addr": peer.client_host or None,
        "client_port": peer.client_port,
        "backend_start": peer.connected,
        "query_start": peer.query_start,
        "state": peer.state,
        "query": peer.query,
        "backend_type": "client backend",
    }


def _cursor_row(cursor: Declare) -> dict[str, object]:
    return {
        "name": cursor.name,
        "statement": cursor.statement.text,
        "is_holdable": cursor.hold,
        "is_binary": cursor.binary,
        "is_scrollable": cursor.scroll,
    }
