"""The journal of one commit: a file in the state folder, locked by whoever is working on it.

The file is a series of records, each a length, a CRC-32 and MessagePack. A record counts once it
has been synced, and nothing is sent to Milvus before the record that tells of it counts. So a
record that a crash has torn is simply the end of the file.

Without a `Decision`, the steps are to be undone. With one, they are to be finished, unless a
`Reversal` follows. After `Finished`, only cleaning up is left.
"""

import asyncio
import errno
import fcntl
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, reduce
from operator import or_
from pathlib import Path
from typing import Any, Self

import msgspec

from proxy.commit.steps import Step
from proxy.errors import SqlError, State
from proxy.threads import run_in_thread_if_large

VERSION = 1
RUNNING, UNFINISHED = ".running", ".unfinished"
_MAGIC = b"pgmilvus journal "
_FIRST_LINE = b"%b%d\n" % (_MAGIC, VERSION)
_HEAD = struct.Struct("<?II")  # whether it is a step, its length, and its checksum


class _Record(msgspec.Struct, tag=True, frozen=True):
    pass


class Opening(_Record, frozen=True):
    database: str
    proxy: str
    user: str  # of Milvus
    is_claimed: bool  # other proxies are told of it, by a claim on each table


class Tables(_Record, frozen=True):
    names: list[str]


class Replacement(_Record, frozen=True):
    """The next record is to stand for this earlier step."""

    step: int


class Decision(_Record, frozen=True):
    applied: int  # so many steps were done before it


class Reversal(_Record, frozen=True):
    begun: int  # no more steps than these can have been done


class Finished(_Record, frozen=True):
    is_undone: bool


Record = Opening | Tables | Replacement | Decision | Reversal | Finished
_read_record = msgspec.msgpack.Decoder(Record).decode


@cache
def _step_decoder() -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(reduce(or_, Step.__subclasses__()))


class Journal:
    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self.name = path, path.stem
        self._descriptor = descriptor
        self._end = len(_FIRST_LINE)
        self._places: list[int] = []  # of each step
        self._replaced: int | None = None
        self._is_listed = False  # its name has been synced too
        self.opening: Opening | None = None
        self.tables: list[str] = []
        self.decision: Decision | None = None
        self.reversal: Reversal | None = None
        self.finished: Finished | None = None

    def __len__(self) -> int:
        return len(self._places)

    @classmethod
    def create(cls, folder: Path, name: str) -> Self:
        with _storing(folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            path = folder / f"{name}{RUNNING}"
            journal = cls(path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            try:
                journal.try_lock()
                os.write(journal._descriptor, _FIRST_LINE)
            except OSError:
                journal.remove()
                raise
        return journal

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """An existing journal, not yet locked or read. None if it has just gone."""
        try:
            return cls(path, os.open(path, os.O_RDWR))
        except FileNotFoundError:
            return None

    def try_lock(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    @property
    def has_begun(self) -> bool:
        """False while it is so new that its maker may not have locked it yet."""
        return os.fstat(self._descriptor).st_size > 0

    @property
    def is_removed(self) -> bool:
        return not os.fstat(self._descriptor).st_nlink

    def read(self, *, verify: bool) -> None:
        """Take in the records. `verify` reads the steps too, and is needed before any is used."""
        first = os.pread(self._descriptor, len(_FIRST_LINE), 0)
        if first.startswith(_MAGIC) and first != _FIRST_LINE:
            raise SqlError(
                State.OBJECT_NOT_IN_PREREQUISITE_STATE,
                f"the journal {self.path} has an unknown format",
                hint="Let the pgmilvus that wrote it finish it.",
            )
        while len(head := os.pread(self._descriptor, _HEAD.size, self._end)) == _HEAD.size:
            is_step, size, checksum = _HEAD.unpack(head)
            if is_step and not verify:
                self._note(None, size)
                continue
            data = os.pread(self._descriptor, size, self._end + _HEAD.size)
            if not data or zlib.crc32(data) != checksum:
                break
            self._note(None if is_step else _read_record(data), size)

    async def step(self, number: int) -> Step:
        place = self._places[number]
        with _storing(self.path):
            size = _HEAD.unpack(os.pread(self._descriptor, _HEAD.size, place))[1]
            data = os.pread(self._descriptor, size, place + _HEAD.size)
        step: Step = _step_decoder().decode(data)
        return step

    async def add(self, record: Record | Step) -> None:
        data, is_step = msgspec.msgpack.encode(record), isinstance(record, Step)
        with _storing(self.path):
            await _to_its_end(run_in_thread_if_large(len(data), self._write, data, is_step))
        self._note(None if isinstance(record, Step) else record, len(data))

    async def sync(self) -> None:
        with _storing(self.path):
            await _to_its_end(asyncio.to_thread(self._sync))

    def rename(self, suffix: str) -> None:
        self.path = self.path.rename(self.path.with_suffix(suffix))

    def remove(self) -> None:
        for suffix in RUNNING, UNFINISHED:  # it may have been renamed since it was opened
            self.path.with_suffix(suffix).unlink(missing_ok=True)
        self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _write(self, data: bytes, is_step: bool) -> None:
        head = _HEAD.pack(is_step, len(data), zlib.crc32(data))
        if os.pwritev(self._descriptor, [head, data], self._end) < len(head) + len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _sync(self) -> None:
        os.fsync(self._descriptor)
        if not self._is_listed:
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
            self._is_listed = True

    def _note(self, record: Record | None, size: int) -> None:
        replaced, self._replaced = self._replaced, None
        match record:
            case None if replaced is None:
                self._places.append(self._end)
            case None:
                self._places[replaced or 0] = self._end
            case Opening():
                self.opening = record
            case Tables():
                self.tables += record.names
            case Replacement():
                self._replaced = record.step
            case Decision():
                self.decision = record
            case Reversal():
                self.reversal = record
            case Finished():
                self.finished = record
        self._end += _HEAD.size + size


async def _to_its_end(work: Any) -> None:
    """A thread cannot be cancelled, and the file must not be used or closed under it."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


@contextmanager
def _storing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise SqlError(
            State.DISK_FULL if is_full else State.IO_ERROR,
            f"could not keep the commit's journal in {path}: {error.strerror}",
            hint="Make room there, or choose another folder with the setting state_folder.",
        ) from None
