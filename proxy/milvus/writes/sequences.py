"""Sequences, kept in the properties of their collection.

A proxy takes values a range at a time, and writes a claim before it uses any:

    pgmilvus.sequence.<column>.<lineage>.<nonce> = 1:<last value of the range>

Milvus has no compare-and-swap, but it merges properties by name. So a proxy writes a claim of its
own and then reads them all. Of two that reach for the same values at least one sees the other,
and tries again further up. The lineage is shared by all claims since the sequence last started
over, and tells a proxy whether the range in its hands still belongs to the table.
"""

import asyncio
import random
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from proxy.catalog.schema import Collection, Field
from proxy.errors import SqlError, State
from proxy.milvus.engine import Engine
from proxy.milvus.protos import add_pairs, as_dict, milvus_pb
from proxy.milvus.transport import TIMEOUT_SECONDS

PREFIX = "pgmilvus.sequence."
FORMAT = "1"
FIRST_RANGE, WIDEST_RANGE = 32, 16_384
AUTO_ID_FLOOR = 10**12  # clear of the keys that Milvus gives to the rows of other clients
_ATTEMPTS = 20
_PARTING_SECONDS = 2.0


@dataclass(slots=True)
class _Range:
    table: Collection
    column: str
    claim: str
    used: int
    last: int
    width: int


def _lineage(claim: str) -> str:
    return claim.rpartition(".")[0]


def _claims(properties: Mapping[str, str], column: str) -> dict[str, int]:
    claims = {}
    for name, value in properties.items():
        if name.startswith(f"{PREFIX}{column}."):
            version, _, last = value.partition(":")
            if version != FORMAT or not last.isdecimal():
                raise SqlError(
                    State.OBJECT_NOT_IN_PREREQUISITE_STATE,
                    f'the sequence of column "{column}" is kept in an unknown format',
                    hint="A newer pgmilvus may have written it.",
                )
            claims[name] = int(last)
    return claims


class Sequences:
    """The ranges in one account's hands. Callers take turns at each column."""

    def __init__(self) -> None:
        self._ranges: dict[str, _Range] = {}  # by lineage

    async def draw(self, engine: Engine, table: Collection, field: Field, count: int) -> list[int]:
        """The next values. `table` must be current, as its claims say which range is its own."""
        lineages = map(_lineage, _claims(table.properties, field.name))
        own = next(filter(None, map(self._ranges.get, lineages)), None)
        values: list[int] = []
        if own:
            values += range(own.used + 1, min(own.used + count, own.last) + 1)
            own.used, own.table = own.used + len(values), table
        if missing := count - len(values):
            width = min(2 * own.width, WIDEST_RANGE) if own else FIRST_RANGE
            floor = AUTO_ID_FLOOR if field.auto_id else 0
            own = await _reserve(engine, table, field.name, missing + width, floor)
            values += range(own.used + 1, own.used + missing + 1)
            own.used, own.width = own.used + missing, width
            if not self._ranges:
                engine.transport.before_closing.append(partial(self._give_back, engine))
            self._ranges[_lineage(own.claim)] = own
        return values

    async def _give_back(self, engine: Engine) -> None:
        """Shorten our claims to what was used, so that a clean restart leaves no gap."""
        unused = {own.claim: own for own in self._ranges.values()}
        with suppress(TimeoutError, SqlError):
            async with asyncio.timeout(_PARTING_SECONDS):
                for own in self._ranges.values():
                    await _shorten(engine, own.table, unused)
                # The tables of the rest are gone, or have been renamed.
                for database, table in {e.table.database: e.table for e in unused.values()}.items():
                    for name in await engine.collection_names(database):
                        await _shorten(engine, replace(table, real_name=name), unused)


async def _shorten(engine: Engine, table: Collection, unused: dict[str, _Range]) -> None:
    with suppress(SqlError):
        if ours := unused.keys() & await _properties(engine, table):
            await _alter(engine, table, {claim: unused.pop(claim).used for claim in ours})


async def move(engine: Engine, table: Collection, column: str, last: int) -> None:
    """Have a sequence go on after `last`, in a new lineage."""
    old = _claims(await _properties(engine, table), column)
    await _alter(engine, table, {_new_claim(column, {}): last})
    if old:
        await _alter(engine, table, {}, list(old))


async def restart(engine: Engine, table: Collection, used: Mapping[str, int]) -> None:
    """Start all of a table's sequences over, past the values that are `used` already."""
    if old := [name for name in await _properties(engine, table) if name.startswith(PREFIX)]:
        await _alter(engine, table, {}, old)
    if claims := {_new_claim(column, {}): last for column, last in used.items()}:
        await _alter(engine, table, claims)


def _new_claim(column: str, claims: Mapping[str, int]) -> str:
    first = f"{PREFIX}{column}.{secrets.token_hex(6)}"
    lineage = _lineage(max(claims, key=claims.__getitem__)) if claims else first
    return f"{lineage}.{secrets.token_hex(6)}"


async def _reserve(
    engine: Engine, table: Collection, column: str, count: int, floor: int
) -> _Range:
    for attempt in range(_ATTEMPTS):
        claims = _claims(await _properties(engine, table), column)
        taken, claim = max([floor, *claims.values()]), _new_claim(column, claims)
        await _alter(engine, table, {claim: taken + count})
        claims = _claims(await _properties(engine, table), column)
        others = {name: last for name, last in claims.items() if name != claim}
        if claim in claims and all(last <= taken for last in others.values()):
            if others:
                await _alter(engine, table, {}, list(others))
            return _Range(table, column, claim, taken, taken + count, 0)
        await asyncio.sleep(random.uniform(0, 0.02 * (attempt + 1)))
    raise SqlError(
        State.SERIALIZATION_FAILURE,
        f'other proxies keep taking the next values of column "{column}"',
        hint="Run the statement again.",
    )


async def _properties(engine: Engine, table: Collection) -> dict[str, str]:
    database, name = table.database, table.real_name
    reply = await engine.transport.look_up("DescribeCollection", database, collection_name=name)
    return as_dict(reply.properties)


async def _alter(
    engine: Engine, table: Collection, claims: Mapping[str, int], stale: Sequence[str] = ()
) -> None:
    """Write claims and delete stale ones. That is safe to repeat, as each has its own name."""
    request = milvus_pb.AlterCollectionRequest(collection_name=table.real_name, delete_keys=stale)
    add_pairs(request.properties, **{name: f"{FORMAT}:{last}" for name, last in claims.items()})
    try:
        await engine.transport.ask("AlterCollection", request, table.database, TIMEOUT_SECONDS)
    finally:
        engine.forget(table.database, table.real_name)
