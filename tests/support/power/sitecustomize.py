"""Loaded into a process by PYTHONPATH, it records what each fsync puts on the disk."""

import json
import os
import stat
import time

_fsync, _pinned = os.fsync, {}


def _identity(path, **where):
    """The file is kept open, so that no other ever gets its number."""
    descriptor = os.open(path, os.O_RDONLY, **where)
    found = os.fstat(descriptor)
    if _pinned.setdefault(found.st_ino, descriptor) != descriptor:
        os.close(descriptor)
    return found.st_ino, stat.S_ISDIR(found.st_mode)


def _entries(descriptor):
    for name in os.listdir(descriptor):  # noqa: PTH208
        try:
            yield name, _identity(name, dir_fd=descriptor)
        except FileNotFoundError:
            continue


def _recording(file):
    descriptor = file if isinstance(file, int) else file.fileno()
    path = os.path.realpath(f"/proc/self/fd/{descriptor}")
    if not path.startswith(os.environ["RECORDED_FOLDER"]):
        return _fsync(descriptor)
    number, is_folder = _identity(f"/proc/self/fd/{descriptor}")
    if is_folder:
        content = dict(_entries(descriptor))
    else:
        content = os.pread(_pinned[number], os.fstat(descriptor).st_size, 0).hex()
    time.sleep(float(os.environ["SYNC_SECONDS"]))  # what is written meanwhile is not covered
    record = os.open(os.environ["SYNC_RECORD"], os.O_WRONLY | os.O_APPEND)
    os.write(record, json.dumps([number, path, content]).encode() + b"\n")
    return os.close(record)


os.fsync = os.fdatasync = _recording
