"""A loss of power, played by making a folder anew from nothing but what was synced."""

import json
import os
from itertools import accumulate
from pathlib import Path


class Disk:
    """Give `variables` to the processes that write to `folder`, which they have to make."""

    def __init__(self, home, sync_seconds=0):
        self._root = home.resolve() / "disk"
        self._root.mkdir()
        self.folder = self._root / "data"
        self._record = home / "syncs"
        self._record.touch()
        paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.variables = {
            "PYTHONPATH": os.pathsep.join(paths),
            "RECORDED_FOLDER": str(self._root),
            "SYNC_RECORD": str(self._record),
            "SYNC_SECONDS": str(sync_seconds),
        }

    @property
    def now(self):
        """A moment, to go back to later."""
        return self._record.stat().st_size

    def moments(self, start, stop):
        """Those at which a sync ended."""
        return list(accumulate(map(len, self._lines(start, stop)), initial=start))[1:]

    def synced_paths(self, start, stop):
        return [json.loads(line)[1] for line in self._lines(start, stop)]

    def after_power_loss(self, moment, copy):
        synced = {number: content for number, _, content in map(json.loads, self._lines(0, moment))}

        def make(path, number, is_folder):
            if is_folder:
                path.mkdir()
                for name, entry in synced.get(number, {}).items():
                    make(path / name, *entry)
            else:
                path.write_bytes(bytes.fromhex(synced.get(number, "")))

        make(copy, self._root.stat().st_ino, True)
        return copy / self.folder.name

    def _lines(self, start, stop):
        lines = self._record.read_bytes()[start:stop].splitlines(keepends=True)
        return [line for line in lines if line.endswith(b"\n")]
