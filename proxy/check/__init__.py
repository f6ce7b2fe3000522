"""`pgmilvus check --deep`: whether a Milvus gives the right answers through the proxy.

It starts a proxy of its own in this process, on a socket in a private folder. That one has the
configuration's Milvus and limits but none of its ports or logins, so another may serve beside it.
A second companion, which no statement of that proxy reaches, works out what the answers should be.

A first SIGINT or SIGTERM lets the statements under way end, since a CREATE TABLE that was cut off
could still take effect after its DROP. A second one gives up at once, and names what may be left.
"""

import asyncio
import secrets
import signal
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import typer
from msgspec import structs

from proxy.check.areas import AREAS, WINDOW
from proxy.check.cases import shorten
from proxy.check.comparing import PREFIX, Client, Comparison, Findings, Interrupted
from proxy.companion import Companion, Space
from proxy.companion.backend import Backend
from proxy.config import Config
from proxy.errors import SqlError, StartupError, State, suggest
from proxy.milvus.engine import Engine
from proxy.milvus.rpc.channel import Endpoint
from proxy.milvus.writes.admin import Admin
from proxy.server.auth.policy import load_policy, milvus_endpoint
from proxy.server.lifecycle import milvus_running, run_checks
from proxy.server.workers.worker import Setup, serving
from proxy.session.shared_memory import SharedMemory

_CONNECTIONS = 8
_STATEMENT_SECONDS = 300
_DIFFERENCES_SHOWN = 10  # of one area
_INTERRUPTED = 130
_CLEAR_LINE = "\r\x1b[K"


async def check_setup(config: Config) -> int:
    """The plain check. Gives the exit status."""
    results = await run_checks(config)
    for is_well, line in results:
        typer.echo(f"{'ok  ' if is_well else 'FAIL'} {line}")
    return 0 if all(is_well for is_well, _ in results) else 1


async def check_deeply(config: Config, database: str, chosen: Sequence[str]) -> int:
    """The plain check, and then the chosen areas, or all. Gives the exit status."""
    names = {name.lower(): name for name in AREAS}
    for name in chosen:
        if name.lower() not in names:
            hint = suggest(name, AREAS) or f"The areas are: {', '.join(AREAS)}."
            raise StartupError(f'there is no area "{name}". {hint}')
    wanted = {name.lower() for name in chosen} or names
    areas = [name for key, name in names.items() if key in wanted]
    stop = _stop_requests()
    with TemporaryDirectory(prefix="pgmilvus-check-") as folder:
        config = _private(config, Path(folder))
        try:
            status = await check_setup(config)
            return status or await _check(config, Path(folder), database, areas, stop)
        except (Interrupted, asyncio.CancelledError):
            return _INTERRUPTED
        except SqlError as error:
            is_login = error.sqlstate == State.INVALID_AUTHORIZATION_SPECIFICATION
            hint = "Give it a login in PGMILVUS_MILVUS_TOKEN." if is_login else error.hint or ""
            problem = f"the check cannot go on: {error.message.rstrip('.')}. {hint}"
            raise StartupError(problem.strip()) from None


def _stop_requests() -> asyncio.Event:
    """An event that the first signal sets. The second cancels this task."""
    stop, task = asyncio.Event(), asyncio.current_task()

    def on_signal() -> None:
        if task and stop.is_set():
            task.cancel()
        else:
            _say("Stopping, and removing the scratch tables. A second Ctrl-C leaves them.")
        stop.set()

    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    return stop


def _private(config: Config, folder: Path) -> Config:
    """The configuration for this run. A proxy that is serving has the lock of its own folder."""
    milvus = structs.replace(config.milvus, window=min(config.milvus.window, WINDOW))
    if milvus.is_embedded and ":" not in milvus.uri:
        _say("The embedded engine is checked in a temporary folder.")
        milvus = structs.replace(milvus, uri=str(folder / "check.db"))
    limits = structs.replace(config.limits, statement_seconds=_STATEMENT_SECONDS, drain_seconds=0)
    return structs.replace(config, milvus=milvus, limits=limits)


async def _check(
    config: Config, folder: Path, database: str, areas: list[str], stop: asyncio.Event
) -> int:
    prefix, differs = f"{PREFIX}{secrets.token_hex(4)}_", False
    async with AsyncExitStack() as stack:
        uri = await stack.enter_async_context(milvus_running(config))
        engine = Engine(endpoint := milvus_endpoint(config.milvus, uri))
        stack.push_async_callback(engine.close)
        version = (await engine.capabilities()).version
        await stack.enter_async_context(_leaving_nothing(engine, database, prefix))
        clients = await stack.enter_async_context(_proxy(config, endpoint, folder, database))
        postgres = await stack.enter_async_context(_postgres(config))
        comparison = Comparison(clients, postgres, version, stop, prefix)
        _say(f'Scratch tables are named {prefix}*, in the database "{database}".')
        try:
            for area in areas:
                findings = await comparison.check(AREAS[area], partial(_progress, area))
                _report(area, findings)
                differs |= bool(findings.differences)
        finally:
            if not _is_abandoned():
                await comparison.drop()
    return int(differs)


@asynccontextmanager
async def _proxy(
    config: Config, endpoint: Endpoint, folder: Path, database: str
) -> AsyncIterator[list[Client]]:
    """Connections to a private proxy. It needs no login, as only this OS user can reach it."""
    policy = replace(load_policy(config), users={}, pass_through=False, requires_tls=False)
    path, login = folder / "socket", {"user": "check", "database": database, "TimeZone": "UTC"}
    async with AsyncExitStack() as stack:
        listening = stack.enter_context(socket.socket(socket.AF_UNIX))
        listening.bind(str(path))
        setup = Setup(config, endpoint, policy)
        await stack.enter_async_context(serving(setup, SharedMemory.create(1), [listening]))
        clients = []
        for _ in range(min(_CONNECTIONS, config.limits.connections)):
            clients.append(await Client.connect(path, login))
            stack.callback(clients[-1].close)
        yield clients


@asynccontextmanager
async def _postgres(config: Config) -> AsyncIterator[Backend]:
    companion = Companion(config.companion.programs)
    companion.start()
    try:
        backend = await companion.lease(Space("", "default"))
        yield backend
    finally:
        await companion.stop()


@asynccontextmanager
async def _leaving_nothing(engine: Engine, database: str, prefix: str) -> AsyncIterator[None]:
    """At the end, drop what SQL has left of this run's collections, or say that they are left."""
    left = (
        f'collections named {prefix}* may be left in the database "{database}". '
        "Remove them with DROP TABLE ... CASCADE."
    )
    await engine.collection_names(database)
    try:
        yield
    finally:
        try:
            if _is_abandoned():
                raise asyncio.CancelledError
            for name in await engine.collection_names(database):
                if name.startswith(prefix):
                    await Admin(engine, database).drop(name)
        except asyncio.CancelledError:
            _say(f"pgmilvus: {left}")
            raise
        except SqlError as error:
            raise StartupError(f"{error.message.rstrip('.')}, so {left}") from None


def _is_abandoned() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _report(area: str, findings: Findings) -> None:
    differences, details = findings.differences, []
    if differences:
        verdict = f"differs in {len(differences)} of {len(differences) + findings.held} statements"
    elif findings.held:
        verdict = f"holds in {findings.held} statements"
    else:
        verdict = "not in this release"
    for statement, got, expected in differences[:_DIFFERENCES_SHOWN]:
        details += [shorten(" ".join(statement.split())), f"  gave: {got}", f"  right: {expected}"]
    if hidden := len(differences[_DIFFERENCES_SHOWN:]):
        details.append(f"and {hidden} more")
    details += [f"not in this release: {each}" for each in findings.refusals]
    _say("")
    typer.echo("\n    ".join([f"{area}: {verdict}", *details]))


def _progress(area: str, done: int, total: int) -> None:
    if sys.stderr.isatty():
        typer.echo(f"{_CLEAR_LINE}{area}: {done} of {total} ...", err=True, nl=False)
    elif not done:
        _say(f"Checking {area} ...")


def _say(line: str) -> None:
    """Write to standard error, over the line of progress."""
    start = _CLEAR_LINE if sys.stderr.isatty() else ""
    typer.echo(start + line, err=True, nl=bool(line))
