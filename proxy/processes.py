"""Child processes: starting them, starting them again when they end, and stopping them."""

import asyncio
import logging
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from proxy.errors import StartupError

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.04, 30.0

_log = logging.getLogger(__name__)


async def spawn(module: str, *arguments: object, **options: Any) -> Process:
    """Run one of our modules. It leaves when its input closes, so it never outlives us."""
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", module, *map(str, arguments)),
        stdin=PIPE,
        stdout=PIPE,
        start_new_session=True,  # Ctrl-C is for the parent, which stops its children in order
        **options,
    )


async def supervise(
    name: str, run: Callable[[], Awaitable[int]], attempts: int | None = None
) -> None:
    """Call `run`, which gives the child's exit status, until so many calls in a row have failed."""
    failures, pause = 0, _FIRST_PAUSE_SECONDS
    while failures != attempts:
        try:
            _log.warning("%s ended with status %d; restarting", name, await run())
            failures, pause = 0, _FIRST_PAUSE_SECONDS
        except (StartupError, OSError) as error:
            _log.error("%s", error)
            failures, pause = failures + 1, min(2 * pause, _LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(pause)


async def stop(name: str, process: Process | None, seconds: float) -> None:
    """Close the child's input, and kill it if it has not left in time."""
    if process and process.stdin:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), seconds)
        except TimeoutError:
            _log.warning("%s did not stop in time, and is killed", name)
            kill(process)
            await process.wait()


def kill(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
