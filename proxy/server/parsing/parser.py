"""Decides where a text is parsed. A thread would not do: pglast and orjson hold the GIL."""

import asyncio
import pickle
import re
from asyncio.subprocess import DEVNULL, Process

import sqlparse_ext
from proxy.cache import Cache
from proxy.config import Limits
from proxy.errors import SqlError, State
from proxy.processes import kill, spawn
from proxy.server.parsing.lifting import Lifter, Statements
from sqlparse_ext.lexer import NUMBER

_ALWAYS_LIGHT, _NEVER_LIGHT = 4096, 64 * 1024
# The cost is in the number of tokens, and a vector is only one. Whatever could hide where a string
# begins (block comments, backslashes, dollar quotes) does not match, and so counts as heavy.
_VECTOR = rf"(?:(?i:array)|>\s*+)\[\s*+-?{NUMBER}(?:\s*+,\s*+-?{NUMBER})++\s*+\]"
_TOKEN = rf"""'[^'\\]*+'|"[^"]*+"|{_VECTOR}|--[^\r\n]*+|\w++|\$\d|/(?!\*)|[^'"\\$/]"""
_FEW_TOKENS = re.compile(rf"(?:\s*+(?:{_TOKEN})){{0,2000}}+\s*+")
_CHILDREN = 4
_KEEPS_CHILD = 1 << 20  # after a longer text the child is ended, which gives its memory back


class Parser:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._cache: Cache[str, Statements] = Cache(limits.cached_statements)
        self._idle: list[Process] = []
        self._places = asyncio.Semaphore(_CHILDREN)
        self.lift = Lifter(self.parse, limits).lift

    async def parse(self, sql: str) -> Statements:
        limits = self._limits
        if len(sql) > limits.statement_bytes:
            raise SqlError(
                State.PROGRAM_LIMIT_EXCEEDED,
                f"a query of {len(sql)} characters is over the limit of {limits.statement_bytes}",
                hint="Split it, or raise limits.statement_bytes.",
            )
        is_cached = len(sql) <= limits.cached_statement_bytes
        if is_cached and (statements := self._cache.get(sql)):
            return statements
        try:
            statements = sqlparse_ext.parse(sql) if _is_light(sql) else await self._in_child(sql)
        except sqlparse_ext.ParseError as error:
            raise SqlError(
                error.sqlstate, error.message, position=error.position, hint=error.hint
            ) from None
        if is_cached:
            self._cache.put(sql, statements)
        return statements

    async def close(self) -> None:
        while self._idle:
            child = self._idle.pop()
            kill(child)
            await child.wait()

    async def _in_child(self, sql: str) -> Statements:
        async with self._places:
            child = await self._child()
            try:
                answer = await self._ask(child, sql.encode())
            except BaseException:
                kill(child)
                raise
            if len(sql) < _KEEPS_CHILD:
                self._idle.append(child)
            else:
                kill(child)
            # This thread does share the GIL, as each node of the tree is set up in Python.
            parsed: Statements | list[object] = await asyncio.to_thread(pickle.loads, answer)
        if isinstance(parsed, list):
            raise sqlparse_ext.ParseError(*parsed)  # type: ignore[arg-type]
        return parsed

    async def _child(self) -> Process:
        while self._idle:
            if (child := self._idle.pop()).returncode is None:
                return child
        # A dying parser may quote the text, so its errors go nowhere.
        return await spawn(__package__, self._limits.parse_memory_mb << 20, stderr=DEVNULL)

    async def _ask(self, child: Process, text: bytes) -> bytes:
        assert child.stdin
        assert child.stdout
        child.stdin.writelines([len(text).to_bytes(8), text])
        try:
            return await child.stdout.readexactly(int.from_bytes(await child.stdout.readexactly(8)))
        except (EOFError, ConnectionError):
            raise SqlError(
                State.PROGRAM_LIMIT_EXCEEDED,
                f"the query cannot be parsed in {self._limits.parse_memory_mb} MB of memory",
                hint="Split it, use COPY or parameters, or raise limits.parse_memory_mb.",
            ) from None


def _is_light(sql: str) -> bool:
    return len(sql) <= _ALWAYS_LIGHT or (
        len(sql) < _NEVER_LIGHT and bool(_FEW_TOKENS.fullmatch(sql))
    )
