"""One run of a statement that writes: it completes rows, checks them, and has them held."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any

from proxy.catalog.schema import Field, Storage
from proxy.dml.embedding import generated_values
from proxy.dml.targets import DEFAULT, Destination, Given, default_values
from proxy.errors import SchemaChanged, SqlError, State
from proxy.milvus.writes.rows import Records
from proxy.milvus.writes.writer import Writer
from proxy.session.commit import CALL_ROWS, digests, duplicate_key
from proxy.session.context import Context
from proxy.session.table_view import TableView
from proxy.session.write_log import Entry, Kind

# A block learns of a duplicate key at the statement, unless that would cost a call for each row.
_SMALL_LOOKUPS = 16
_WORTHWHILE_LOOKUP_ROWS = 50
_SYNC_BYTES = 10  # with a Flush


class Writing:
    def __init__(
        self, context: Context, destination: Destination, held: TableView, writer: Writer
    ) -> None:
        self.context = context
        self.key = destination.collection.key
        self.count = 0  # for the command tag
        self._destination, self._held, self._writer = destination, held, writer
        self._first_entry = len(held.log or ())

    async def new_rows(self, given: Given, size: int) -> Records:
        """They still lack their embeddings, which only rows that get written are worth."""
        missing = {each: [DEFAULT] * size for each in self._destination.fields if each not in given}
        return await self._fitted({**given, **missing}, Records(size, {}))

    async def changed_rows(self, given: Given, before: Records) -> Records:
        return await self.generate(await self._fitted(given, before), before)

    async def generate(self, rows: Records, before: Records | None = None) -> Records:
        """The rows with their embeddings. `before` has vectors that need not be made again."""
        generated = {
            field: await generated_values(self.context, field, rows, before)
            for field in self._destination.fields
            if field.embedding
        }
        return self._destination.fit(generated, rows) if generated else rows

    async def fetch(self, keys: Sequence[Any], fields: Sequence[Field]) -> Records:
        return await self._held.fetch(self._writer, keys, fields)

    async def commits(self) -> int:
        """Before rows are read, for `lock`. A commit that is under way is waited for."""
        context, name = self.context, self._destination.collection.real_name
        async with context.lock_table(name):
            return context.commits(name)

    async def lock(self, keys: Sequence[Any], commits: int | None = None) -> bool:
        """Wait for others who change these rows. False if they have to be read again."""
        context, name = self.context, self._destination.collection.real_name
        is_new = not self._held.is_empty and await context.locks.change_rows(name, keys)
        return not is_new or commits == context.commits(name)

    def already_written(self, keys: Sequence[Any]) -> set[Any]:
        """Those of the keys that this very statement has changed."""
        versions = self._held.versions(keys)
        return {key for key, version in versions.items() if version.entry >= self._first_entry}

    async def insert(
        self, rows: Records, lines: Sequence[int] = (), *, conditional: bool = False
    ) -> None:
        partitions = [self._destination.home()] * rows.size
        entry = Entry(Kind.INSERT, self._keys(rows), partitions, (), (), lines, conditional)
        if not conditional:
            await self._refuse_duplicates(entry)
        self._held.has_unnamed_rows |= self._destination.has_milvus_keys
        await self._hold(entry, rows)
        self.count += rows.size

    async def update(self, old: Records, new: Records) -> None:
        keys, new_keys = self._keys(old), self._keys(new)
        homes = await self._held.locate(self._writer, keys)
        same = [place for place, key in enumerate(keys) if key == new_keys[place]]
        moved = [place for place, key in enumerate(keys) if key != new_keys[place]]
        await self._hold(self._over(Kind.UPDATE, old.take(same), homes, same), new.take(same))
        if moved:
            await self._hold(self._over(Kind.DELETE, old.take(moved), homes, moved), None)
            rows = new.take(moved)
            entry = Entry(Kind.INSERT, self._keys(rows), [homes[place] for place in moved])
            await self._refuse_duplicates(entry)
            await self._hold(entry, rows)
        self.count += old.size

    async def delete(self, old: Records) -> None:
        await self._hold(self._over(Kind.DELETE, old, (), ()), None)
        self.count += old.size

    async def _fitted(self, given: Given, before: Records) -> Records:
        filled = {
            field: await self._defaulted(field, values)
            for field, values in given.items()
            if not field.embedding
        }
        return self._destination.fit(filled, before)

    def _over(self, kind: Kind, old: Records, homes: Sequence[str], places: Sequence[int]) -> Entry:
        watched, partitions = tuple(old.columns), [homes[place] for place in places]
        return Entry(kind, self._keys(old), partitions, watched, digests(old, watched))

    def _keys(self, rows: Records) -> list[Any]:
        return list(rows[self.key.name])

    async def _hold(self, entry: Entry, rows: Records | None) -> None:
        if entry.keys:
            self.context.write_buffer.write(self._held, self._writer, entry, rows)
        if len(entry.keys) > 1:
            await asyncio.sleep(0)

    async def _refuse_duplicates(self, entry: Entry) -> None:
        versions = self._held.versions(entry.keys)
        taken = {key for key, version in versions.items() if version.kind is not Kind.DELETE}
        unknown = [key for key in entry.keys if key not in versions]
        if asked := self._to_look_up(entry, unknown):
            stored = (await self._writer.fetch(asked, [self.key]))[self.key.name]
            if earlier := set(stored).difference(entry.keys):
                raise duplicate_key(self._destination.collection, min(earlier), None)
            taken.update(stored)
        for place, key in enumerate(entry.keys):
            if key in taken:
                line = entry.lines[place] if entry.lines else None
                raise duplicate_key(self._destination.collection, key, line)
            taken.add(key)

    def _to_look_up(self, entry: Entry, keys: list[Any]) -> list[Any]:
        """COMMIT looks for every key. These are the ones that it pays to look for sooner."""
        transaction, held = self.context.transaction, self._held
        if held.is_empty:
            return []
        if transaction.in_block:
            held.lookups += 1
            is_cheap = held.lookups <= _SMALL_LOOKUPS or len(keys) >= _WORTHWHILE_LOOKUP_ROWS
            return keys if is_cheap or transaction.savepoints else []
        if entry.lines:
            return []
        # An error at Sync would wedge psycopg's pipeline, so its last statement answers for all.
        held.unchecked += keys
        if self.context.client.decoder.buffered > _SYNC_BYTES and len(held.unchecked) < CALL_ROWS:
            return []
        keys, held.unchecked = held.unchecked, []
        return keys

    async def _defaulted(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        if not (count := values.count(DEFAULT)):
            return values
        if field.auto_id and self._destination.has_milvus_keys:
            defaults = _stand_in_keys(field, count)
        elif field.sequence or field.auto_id:
            defaults = await self._draw(field, count)
        else:
            defaults = default_values(field, count, self.context.transaction.now)
        remaining = iter(defaults)
        return [next(remaining) if each is DEFAULT else each for each in values]

    async def _draw(self, field: Field, count: int) -> list[int]:
        context, name, drawn = self.context, self._writer.table.name, self._held.drawn
        if drawn is not None and not field.auto_id:
            last = drawn[field.name] = drawn.get(field.name, 0) + count
            values = list(range(last - count + 1, last + 1))
        else:
            async with context.lock_sequences(name):
                if (table := await context.engine.collection(context.database, name)) is None:
                    raise SchemaChanged(name)
                sequences = context.account.sequences
                values = await sequences.draw(context.engine, table, field, count)
        if values[-1] >= (limit := 1 << (8 * field.type.size - 1)):
            message = f'reached maximum value of sequence "{name}_{field.name}_seq" ({limit - 1})'
            raise SqlError(State.SEQUENCE_GENERATOR_LIMIT_EXCEEDED, message)
        return values


def _stand_in_keys(key: Field, count: int) -> list[Any]:
    """What tells held rows apart until Milvus gives them keys. No key of Milvus's is negative."""
    numbers = range(first := -secrets.randbits(62) - count, first + count)
    return list(map(str, numbers) if key.storage is Storage.VARCHAR else numbers)
