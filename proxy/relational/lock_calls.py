"""Calls of the advisory lock functions in a statement that the companion evaluates.

The locks are the proxy's, and a backend cannot ask for one and go on. So each call gets a list of
the answers so far, and the first that finds none fails with its arguments. The proxy then makes
that call, and has the statement evaluated again over the same inputs. Thus the very calls are made
that PostgreSQL would make, in its order, and no backend is kept busy by a wait.
"""

import orjson

from proxy.errors import SqlError, State, not_supported
from proxy.expressions.bindings import Argument
from proxy.session.advisory import LOCK_FUNCTIONS, UNLOCK_ALL
from proxy.session.context import Context
from proxy.session.session_functions import FUNCTIONS
from sqlparse_ext.statements import CallSite, Statement

MAX_CALLS = 256  # in one statement, as each costs an evaluation
_REQUEST = "PM001"
_REPEATED = ("InsertStmt", "UpdateStmt", "DeleteStmt")


def lock_calls(statement: Statement) -> list[CallSite]:
    return [e for e in statement.calls if e.name in LOCK_FUNCTIONS or e.name == UNLOCK_ALL]


def misplaced(call: CallSite, where: str) -> SqlError:
    hint = "Call it in a SELECT of its own."
    return not_supported(f"{call.name}() cannot be called {where}", call.span.start, hint=hint)


def check_lock_calls(statement: Statement) -> None:
    """Refuse calls that would be kept for later, or be counted twice if rows are read again."""
    for call in lock_calls(statement):
        function = LOCK_FUNCTIONS.get(call.name)
        is_counted = not (function and function.ends_with_transaction)
        if statement.kind == "ViewStmt":
            raise misplaced(call, "in a view")
        if is_counted and (statement.kind in _REPEATED or any(e.locking for e in statement.blocks)):
            raise misplaced(call, "in a statement that writes or locks rows")


class Answers:
    """The calls that one run of a statement has made."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._made: list[tuple[object, object]] = []

    @property
    def argument(self) -> Argument:
        return orjson.dumps(self._made), False

    async def add(self, error: SqlError) -> bool:
        """Make the call that an error of the companion asks for. False if it is a real error."""
        if error.sqlstate != _REQUEST:
            return False
        if len(self._made) >= MAX_CALLS:
            raise SqlError(
                State.PROGRAM_LIMIT_EXCEEDED,
                f"a statement may call advisory lock functions up to {MAX_CALLS} times",
                hint="Add a LIMIT, or a condition that leaves fewer rows.",
            ) from None
        name, *key = call = orjson.loads(error.message)
        self._made.append((call, await FUNCTIONS[name].call(self._context, *key)))
        return True
