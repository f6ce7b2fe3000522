"""Checks, before a read, that no stored JSON would be misread by its filter."""

from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import replace

from proxy.conditions.filters import (
    AllOf,
    AnyOf,
    Filter,
    Guarded,
    Path,
    any_of,
    compare,
    is_number_or_boolean,
)
from proxy.errors import NotNative
from proxy.milvus.reads.reader import CollectionReader
from proxy.milvus.reads.scans import scan
from proxy.milvus.requests import Hybrid, Nearest, Read, Scan, Source


def guards_of(request: Read) -> list[Guarded]:
    if isinstance(request, Hybrid):
        waiting = [branch.filter for branch in request.branches]
    else:
        waiting = [request.branch.filter if isinstance(request, Nearest) else request.filter]
    guards = []
    for rows in waiting:  # which grows
        if isinstance(rows, Guarded):
            guards.append(rows)
            waiting.append(rows.filter)
        elif isinstance(rows, (AllOf, AnyOf)):
            waiting += rows.filters
        elif isinstance(path := getattr(rows, "subject", None), Path):
            guards += _first_elements(rows, path)
    return guards


async def check_guards(
    reader_of: Callable[[Source], CollectionReader], request: Read, guards: list[Guarded]
) -> None:
    source = replace(request.source, outputs=(request.source.collection.key,))
    for guard in {each.misread: each for each in guards}.values():
        async with aclosing(scan(reader_of(source), Scan(source, guard.misread, 1, 0))) as found:
            async for batch in found:
                raise NotNative(
                    f"Milvus cannot evaluate this condition: {guard.problem}",
                    hint=f"The row with key {batch.columns[0][0]} holds such a value.",
                )


def _first_elements(rows: Filter, path: Path) -> Iterator[Guarded]:
    for depth, key in enumerate(path.keys):
        if key == 0 and (depth or path.field.dynamic):
            misread = _is_scalar(Path(path.field, path.keys[:depth]))
            yield Guarded(rows, misread, "PostgreSQL takes a JSON scalar for its own element 0")


def _is_scalar(path: Path) -> Filter:
    return any_of(is_number_or_boolean(path), compare(path, ">=", ""))
