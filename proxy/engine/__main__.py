"""Serves a folder: `python -m proxy.engine FOLDER ADDRESS`, at `unix:PATH` or `HOST:PORT`.

It prints `ready` and its port, or why it cannot start, and serves until its standard input closes.
That happens however its parent ends, so the engine never outlives it.
"""

import gc
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from proxy.engine.catalog import Catalog

_LOCK_WAIT_SECONDS = 2.0  # the engine of a proxy that was just killed may still be flushing
_OLD_FILE = (
    "it is a file of Milvus Lite 2, which Milvus Lite 3 cannot read. To bring the rows over, run "
    "`pgmilvus engine NEW_FOLDER`. Then, in a Python environment that has milvus-lite<3, read each "
    "collection with pymilvus's query_iterator and insert it at http://127.0.0.1:19530. "
    "docs/engines.md has the script."
)


def _open(folder: Path) -> "Catalog":
    from proxy.engine import lite
    from proxy.engine.catalog import Catalog

    lite.check()
    if folder.is_file():
        with folder.open("rb") as file:
            is_old = file.read(6) == b"SQLite"
        raise OSError(_OLD_FILE if is_old else "it is a file, not a folder")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    give_up = time.monotonic() + _LOCK_WAIT_SECONDS
    while True:
        try:
            return Catalog(folder)
        except lite.DataDirLockedError:
            if time.monotonic() > give_up:
                raise OSError("the folder is locked: another process is using it") from None
            time.sleep(0.1)


def main(folder: Path, address: str) -> None:
    socket = Path(address.removeprefix("unix:")) if address.startswith("unix:") else None
    try:
        catalog = _open(folder)
        from proxy.engine.server import listen  # here, so that a missing name is a plain message

        if socket:
            socket.parent.mkdir(mode=0o700, exist_ok=True)
        try:
            server, port = listen(catalog, address)
        except RuntimeError:
            raise OSError(f"cannot listen on {address}. Is it in use?") from None
    except Exception as error:
        print(error, flush=True)
        sys.exit(1)
    gc.freeze()  # or each full collection would go through all that the libraries have made
    # A service manager signals all processes at once, and a proxy needs its engine to the last.
    signal.signal(signal.SIGTERM, signal.SIG_IGN if socket else lambda *_: sys.exit())
    try:
        print("ready", port, flush=True)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads that pipe any more
        sys.stdin.read()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        server.stop(grace=5).wait()
        catalog.close()
        if socket:
            shutil.rmtree(socket.parent, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
