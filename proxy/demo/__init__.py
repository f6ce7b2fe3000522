"""`pgmilvus demo`: a dozen dishes in a throwaway folder, one hybrid search, and psql."""

import asyncio
import shlex
import shutil
import signal
import sys
from contextlib import closing
from importlib.resources import files

import typer

from proxy.companion import backend as client
from proxy.config import Config, MilvusConfig, ModelConfig
from proxy.embedding import require_extra
from proxy.errors import StartupError
from proxy.server.lifecycle import Address, running, stop_requests
from proxy.temporary import TemporaryFolder

_MODEL = "Xenova/all-MiniLM-L6-v2"
_DOWNLOAD = f"""\
The first run downloads the model {_MODEL} (90 MB) from the Hugging Face hub,
into the hub's usual cache. The model runs here: no text leaves this machine.
"""
_INTRODUCTION = """\
The table "dishes" has a flavour vector (sweet, spicy, sour, savoury) and a BM25 index of words.
Which dishes taste spicy and savoury, and are described as a noodle soup?
"""
_QUERY = """\
SELECT name, description, score FROM dishes WHERE minutes <= 60
ORDER BY HYBRID (
    flavour <=> '[0.1, 0.9, 0.1, 0.8]' LIMIT 5,
    words   <?> 'noodle soup'          LIMIT 5
) LIMIT 3 WITH (reranker = 'rrf');
"""
_TEXT_INTRODUCTION = """\
The table "dishes" has an embedding of each dish's meaning, and a BM25 index of its words.
Ask both in plain words:
"""
_TEXT_QUERY = """\
SELECT name, description, score FROM dishes
ORDER BY HYBRID (
    meaning <=> 'a dessert with fruit' LIMIT 5,
    words   <?> 'sweet'                LIMIT 5
) LIMIT 3 WITH (reranker = 'rrf');
"""


def sample(*, embed: bool = False) -> str:
    """The SQL that makes the table."""
    script = (files(__name__) / "dishes.sql").read_text()
    return script.replace("-- meaning", "meaning") if embed else script


async def run_demo(port: int, *, embed: bool) -> None:
    introduction, search = (_TEXT_INTRODUCTION, _TEXT_QUERY) if embed else (_INTRODUCTION, _QUERY)
    models = {"minilm": ModelConfig(repository=_MODEL)} if embed else {}
    if embed:
        require_extra()
        typer.echo(_DOWNLOAD)
    stop = stop_requests()
    with TemporaryFolder("demo") as folder:
        config = Config(port=port, milvus=MilvusConfig(uri=f"{folder}/demo.db"), models=models)
        async with running(config) as address:
            table = _format(await _run(address, sample(embed=embed), search))
            typer.echo(f"{introduction}\n{search}\n{table}\n")
            typer.echo(f"Connect with: {shlex.join(address.psql)}")
            if sys.stdin.isatty() and shutil.which("psql"):
                await _open_psql(address, stop)
            elif sys.stdin.isatty():
                typer.echo(
                    "psql is not installed; any PostgreSQL client will do. Ctrl-C ends this."
                )
                await stop.wait()


async def _open_psql(address: Address, stop: asyncio.Event) -> None:
    typer.echo("Your turn. \\q ends the demo.\n")
    # In psql, Ctrl-C cancels a query; it must not stop the server.
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: None)
    psql = await asyncio.create_subprocess_exec(*address.psql)
    ends = [asyncio.create_task(psql.wait()), asyncio.create_task(stop.wait())]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    if psql.returncode is None:
        psql.terminate()


async def _run(address: Address, *queries: str) -> list[list[str]]:
    """The header and rows of the last query. The demo has to work where psql is not installed."""
    reader, writer = await asyncio.open_connection(address.host, address.port)
    startup = client.startup({"user": "demo", "database": "default"})
    table: list[list[str]] = []
    with closing(writer):
        for request in startup, *map(client.query, queries):
            writer.write(request)
            code = b""
            while code != b"Z":
                head = await reader.readexactly(5)
                code, body = head[:1], await reader.readexactly(int.from_bytes(head[1:]) - 4)
                if code == b"T":
                    table = [[each.name for each in client.read_columns(body)]]
                elif code == b"D":
                    [row] = client.read_rows(head + body)
                    table.append([(value or b"").decode() for value in row])
                elif code == b"E":
                    raise StartupError(f"the demo failed: {client.read_report(body)[0].message}")
    return table


def _format(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    header, *rows = (" " + " | ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "\n".join([header, "+".join("-" * (width + 2) for width in widths), *rows])
