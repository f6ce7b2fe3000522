"""The proxy's temporary folders, and the removal of those that a killed proxy has left.

A folder's process keeps a lock on it, and once it has that, sets the folder's sticky bit as a mark.
So a folder with our kind of name, that mark, the right owner and no lock is abandoned.
"""

import fcntl
import os
import pwd
import re
import shutil
import signal
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_NAME = re.compile(r"pgmilvus-[a-z]+-\w{8}")
_MODE = stat.S_ISVTX | stat.S_IRWXU
_STOP_SECONDS, _POLL_SECONDS = 5.0, 0.02


class TemporaryFolder:
    """A folder for this OS user alone. Making one removes the abandoned ones, which blocks."""

    def __init__(self, purpose: str) -> None:
        remove_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=f"pgmilvus-{purpose}-"))
        self.descriptor = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self.descriptor, fcntl.LOCK_EX)
        os.fchmod(self.descriptor, _MODE)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self.descriptor)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def unprivileged_account() -> pwd.struct_passwd | None:
    """Who runs PostgreSQL, which refuses root. The account "postgres" can read real clusters."""
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None


def remove_abandoned() -> None:
    account = unprivileged_account()
    owners = {os.geteuid(), *([account.pw_uid] if account else [])}
    for path in Path(tempfile.gettempdir()).glob("pgmilvus-*"):
        if _NAME.fullmatch(path.name):
            with suppress(OSError):
                _remove_if_abandoned(path, owners)


def _remove_if_abandoned(path: Path, owners: set[int]) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        found = os.fstat(descriptor)
        if found.st_uid in owners and stat.S_IMODE(found.st_mode) == _MODE:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _stop_postgres(path, found.st_uid)
            shutil.rmtree(path)  # which follows no link
    finally:
        os.close(descriptor)


def _stop_postgres(folder: Path, owner: int) -> None:
    """Stop the servers whose data is in a folder. Their pid files may name anyone by now.

    Where there is no /proc, a server stops by itself within a minute of losing its files.
    """
    servers = [each for each in Path("/proc").glob("[0-9]*") if _serves(each, folder, owner)]
    for each in servers:
        with suppress(ProcessLookupError):
            os.kill(int(each.name), signal.SIGQUIT)
    give_up = time.monotonic() + _STOP_SECONDS
    while any(_serves(each, folder, owner) for each in servers) and time.monotonic() < give_up:
        time.sleep(_POLL_SECONDS)


def _serves(process: Path, folder: Path, owner: int) -> bool:
    with suppress(OSError, ValueError):
        program, option, data = os.fsdecode((process / "cmdline").read_bytes()).split("\0")[:3]
        is_server = (Path(program).name, option, Path(data).parent) == ("postgres", "-D", folder)
        return is_server and process.stat().st_uid == owner
    return False
