"""Room on the disk, syncs, and what happens when a write fails.

Rows that are logged behind a torn record would be lost in the next crash. So writes are refused
while room is short, and if one fails all the same, the process ends: the next starts from the log.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from proxy.engine.calls import Code, Refusal

RESERVE_BYTES = 64 << 20  # for the largest write, once in the log and once flushed


def has_room(folder: Path, needed: float = 0) -> bool:
    return shutil.disk_usage(folder).free > RESERVE_BYTES + needed


def need_room(folder: Path, needed: float = 0) -> None:
    if not has_room(folder, needed):
        raise Refusal("the disk that holds its folder is full", Code.QUOTA_EXCEEDED)


@contextmanager
def or_exit() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        try:
            print(f"The embedded Milvus cannot write: {error}", file=sys.stderr, flush=True)
        finally:  # that message may go to the same disk
            os._exit(os.EX_IOERR)


def sync(*paths: Path) -> None:
    """Put the bytes of files, or the names in folders, on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
