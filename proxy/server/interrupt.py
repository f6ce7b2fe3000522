"""Ends a session's running statement from outside: on a cancel request, or at a deadline."""

import asyncio
import math
import time
from collections.abc import Callable
from types import TracebackType

from proxy.errors import SqlError, State
from proxy.session.settings import Settings


class Alarm:
    """Each statement sets it anew, but a timer is made only when the last one is too late."""

    __slots__ = ("_deadline", "_ring", "_timer", "_timer_due")

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = self._timer_due = float("inf")

    def set(self, deadline: float) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        self._deadline = deadline
        if deadline < self._timer_due:
            self.close()
            self._timer_due = deadline
            self._timer = asyncio.get_running_loop().call_later(
                deadline - time.monotonic(), self._check
            )

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_due = None, float("inf")

    def _check(self) -> None:
        self.close()
        if time.monotonic() >= self._deadline:
            self._ring()
        else:
            self.set(self._deadline)


class Interrupt:
    """Inside `with`, an interruption cancels whatever is awaited and comes out as a SqlError."""

    __slots__ = ("_active", "_cause", "_ceiling", "_seconds", "_settings", "_task", "alarm")

    def __init__(self, task: asyncio.Task[None], settings: Settings, ceiling: float) -> None:
        self.alarm = Alarm(self._time_out)
        self._task = task
        self._settings = settings
        self._ceiling = self._seconds = ceiling or math.inf
        self._active = False
        self._cause: str | None = None

    def cancel(self, cause: str = "user request") -> None:
        if self._active and self._cause is None:
            self._cause = cause
            self._task.cancel()

    def _time_out(self) -> None:
        is_ours = self._seconds == self._ceiling
        self.cancel("statement timeout" + " (limits.statement_seconds)" * is_ours)

    def __enter__(self) -> None:
        self._active = True
        timeout = self._settings.statement_timeout
        self._seconds = timeout if 0 < timeout < self._ceiling else self._ceiling
        self.alarm.set(time.monotonic() + self._seconds)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        cause, self._cause, self._active = self._cause, None, False
        # If the connection was lost as well, that cancellation goes on.
        if cause and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise SqlError(State.QUERY_CANCELED, f"canceling statement due to {cause}") from None
