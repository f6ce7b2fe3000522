"""PostgreSQL's server programs, and the private folder that they run in."""

import asyncio
import fcntl
import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

OLDEST_VERSION = 15

_NEEDED = ("postgres", "initdb", "pg_ctl")
_PLACES = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
)
_INSTALL_COMMANDS = {
    "apt-get": "apt-get install -y postgresql",
    "dnf": "dnf install -y postgresql-server",
    "apk": "apk add postgresql",
    "brew": "brew install postgresql@17",
}


def find_programs(setting: Path | None = None) -> Path | None:
    """The folder of the programs. If one is configured, no other is tried. Blocks briefly."""
    return next(filter(_is_usable, [setting.absolute()] if setting else _candidates()), None)


def install_command() -> str:
    """The command for this system's package manager, or for Debian's if it has none we know."""
    return _INSTALL_COMMANDS[next(filter(shutil.which, _INSTALL_COMMANDS), "apt-get")]


@cache
def version_of(folder: Path) -> tuple[int, int]:
    """The major and minor version of the programs."""
    found = re.search(r"(\d+)\.?(\d*)", _output(folder / "postgres", "--version"))
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def _candidates() -> Iterator[Path]:
    if postgres := shutil.which("postgres"):
        yield Path(postgres).resolve().parent
    if folder := _output("pg_config", "--bindir"):
        yield Path(folder)
    for place in _PLACES:
        yield from sorted(Path("/").glob(place), reverse=True)


def _is_usable(folder: Path) -> bool:
    if not all((folder / name).is_file() for name in _NEEDED):
        return False
    return version_of(folder)[0] >= OLDEST_VERSION


def _output(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


PREFIX = "pgmilvus-pg-"

# Its input ends when the proxy does, however that comes about.
_JANITOR = """
read -r _
for data in "$2"/*/; do "$1" stop --mode=immediate --timeout=10 --pgdata="$data"; done
rm -rf "$2"
"""
# uvloop cannot start a process as another user.
_DROP_ROOT = """
import os, sys
os.setgroups([]); os.setgid(int(sys.argv[2])); os.setuid(int(sys.argv[1]))
os.execv(sys.argv[3], sys.argv[3:])
"""


class Folder:
    def __init__(self, programs: Path) -> None:
        """Make the folder, and remove those of proxies that are gone. Blocks."""
        self.programs = programs
        # PostgreSQL refuses to run as root, and the account "postgres" can read real clusters.
        self._account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX))
        self._lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        if self._account:
            os.fchown(self._lock, self._account.pw_uid, self._account.pw_gid)
        for other in self.path.parent.glob(f"{PREFIX}*"):
            with suppress(OSError):
                self._remove_if_abandoned(other)

    async def guard(self) -> None:
        """Start the janitor, who stops every server here and removes the folder."""
        pg_ctl = self.programs / "pg_ctl"
        self._janitor = await self.spawn("/bin/sh", "-c", _JANITOR, "janitor", pg_ctl, self.path)

    async def remove(self) -> None:
        assert self._janitor.stdin
        self._janitor.stdin.close()
        await self._janitor.wait()
        os.close(self._lock)

    async def spawn(self, *command: str | Path, output: int = DEVNULL) -> Process:
        """Run a program unprivileged, and without our environment, which may hold secrets."""
        return await asyncio.create_subprocess_exec(
            *self._as_account(command),
            stdin=PIPE,
            stdout=output,
            stderr=STDOUT,
            cwd="/",
            env={"PATH": os.defpath, "LC_ALL": "C"},
            start_new_session=True,
        )

    async def run(self, program: str, *arguments: str | Path, script: str = "") -> None:
        process = await self.spawn(self.programs / program, *arguments, output=PIPE)
        try:
            output, _ = await process.communicate(script.encode())
        except asyncio.CancelledError:
            await process.communicate()  # or it would write into a folder that is being removed
            raise
        if process.returncode:
            raise OSError(f"{program} failed: {output.decode(errors='replace')[:2000]}")

    def _as_account(self, command: tuple[str | Path, ...]) -> list[str]:
        words = list(map(str, command))
        if not self._account:
            return words
        ids = (str(self._account.pw_uid), str(self._account.pw_gid))
        return [sys.executable, "-ISc", _DROP_ROOT, *ids, *words]

    def _remove_if_abandoned(self, other: Path) -> None:
        descriptor = os.open(other, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            # An empty folder may be so new that it is not locked yet.
            if os.fstat(descriptor).st_uid == self.path.stat().st_uid and any(other.iterdir()):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
        finally:
            os.close(descriptor)
