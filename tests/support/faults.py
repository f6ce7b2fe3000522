"""Ways to break what a proxy depends on, and to see it come back."""

import os
import signal
import socket
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psycopg

from tests.support.operator import children, eventually


class Cable:
    """A TCP relay on loopback, which can be unplugged, cut within a reply, or made silent."""

    def __init__(self, uri):
        address = urlsplit(uri)
        self._upstream = address.hostname, address.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.uri = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self._flowing = threading.Event()
        self.mend()
        threading.Thread(target=self._accept, daemon=True).start()

    def mend(self):
        self._is_plugged, self._mark, self.cuts = True, None, 0
        self._flowing.set()

    def unplug(self):
        self._is_plugged = False
        self._hang_up(*self._sockets)

    def go_silent(self):
        self._flowing.clear()

    def cut_at(self, mark, times=1_000_000):
        """Replies break off where they hold these bytes."""
        self._mark, self._times = mark, times

    def close(self):
        self._flowing.set()
        self._hang_up(self._listener, *self._sockets)
        for each in self._listener, *self._sockets:
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if not self._is_plugged:
                    near.close()
                    continue
                far = socket.create_connection(self._upstream)
                self._sockets += near, far
                for way in (near, far, False), (far, near, True):
                    way[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, source, target, is_reply):
        with suppress(OSError):
            while (data := source.recv(1 << 20)) and self._flowing.wait():
                if is_reply and self._mark and self._mark in data and self.cuts < self._times:
                    self.cuts += 1
                    target.sendall(data[: data.index(self._mark)])
                    break
                target.sendall(data)
        self._hang_up(source, target)

    @staticmethod
    def _hang_up(*sockets):
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def child(proxy, program):
    """The pid of the proxy's child with this in its command line."""
    return eventually(
        lambda: next((p for p, line in children(proxy.process.pid).items() if program in line), 0)
    )


def kill_engine(proxy):
    os.kill(child(proxy, "proxy.engine"), 9)


@contextmanager
def stopped(proxy):
    proxy.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        proxy.process.send_signal(signal.SIGCONT)


def once_back(db, sql):
    """The statement's rows, as soon as it no longer fails with 58000."""

    def attempt():
        with suppress(psycopg.errors.SystemError):
            return [db.execute(sql).fetchall()]

    return eventually(attempt, 60)[0]


def keys(db, table):
    return [key for (key,) in once_back(db, f"SELECT id FROM {table}")]


def load(db, table, ids, body="x"):
    """Into a table that is made if need be."""
    db.execute(
        f"CREATE TABLE IF NOT EXISTS {table} (id bigint PRIMARY KEY, body text, v vector(2))"
    )
    with db.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for key in ids:
            copy.write_row((key, body, f"[{key},1]"))
