"""What the proxy refuses to start with. Nothing here opens a socket."""

import asyncio
import time

import pytest

from proxy.config import load_config
from proxy.errors import StartupError
from proxy.server.auth.gate import Throttle
from proxy.server.auth.policy import load_policy
from proxy.session.shared_memory import SharedMemory
from tests.support.operator import user

SERVER = {"milvus.uri": "http://127.0.0.1:1"}
REFUSALS = [
    ("", {"host": "0.0.0.0", "tls.folder": "tls"}, "PGMILVUS_PASSWORD"),
    ("", {"host": ""}, "PGMILVUS_PASSWORD"),
    ("", {**SERVER, "milvus.token": "root:s3cret"}, "PGMILVUS_PASSWORD"),
    ("", {"milvus.uri": "http://root:s3cret@127.0.0.1:1"}, "PGMILVUS_PASSWORD"),
    ("", {"milvus.token_file": "config.toml", "port": 1}, "empty"),
    ("", {"password": ""}, "empty"),
    ("", {"password_file": "config.toml"}, "empty"),
    ("", {"password_file": "absent"}, "cannot read"),
    ("", {"password": "s3cret", "password_file": "config.toml"}, "not both"),
    ("", {"password": "s3cret", "host": "0.0.0.0"}, "tls.folder"),
    ("", {"tls.cert_file": "config.toml"}, "together"),
    ("", {"tls.cert_file": "config.toml", "tls.key_file": "config.toml"}, "PEM"),
    ("", {"login": "milvus", "tls.folder": "tls"}, "checks passwords"),
    ("", {**SERVER, "login": "milvus"}, "TLS is required"),
    ("", {**SERVER, "login": "milvus", "tls.required": False}, "cannot be false"),
    (user("a"), {**SERVER, "login": "milvus"}, "remove"),
    (user("a") + user("a"), {}, "same name"),
    (user("a", verifier="s3cret"), {}, "pgmilvus password"),
    (user("a", milvus_token_variable="NO_SUCH_VARIABLE"), {}, "empty"),
]


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def configure(text, flags):
        (tmp_path / "config.toml").write_text(text)
        return load_config(tmp_path / "config.toml", {}, flags)

    monkeypatch.chdir(tmp_path)
    return configure


@pytest.mark.parametrize(("text", "flags", "words"), REFUSALS, ids=range(len(REFUSALS)))
def test_what_is_unsafe_is_refused_and_creates_nothing(configure, tmp_path, text, flags, words):
    config = configure(text, flags)
    with pytest.raises(StartupError, match=words) as caught:
        load_policy(config)
    assert "s3cret" not in f"{caught.value} {config!r}"
    assert [each.name for each in tmp_path.iterdir()] == ["config.toml"]


def test_a_password_file_and_a_folder_are_enough_off_loopback(configure, tmp_path):
    (tmp_path / "secret").write_text("s3cret\n")
    config = configure("", {"host": "0.0.0.0", "password_file": "secret", "tls.folder": "tls"})
    first, second = load_policy(config), load_policy(config)
    assert first.requires_tls
    assert list(first.users) == ["pgmilvus"]
    assert (tmp_path / "tls/server.key").stat().st_mode & 0o077 == 0
    assert first.certificate == second.certificate
    assert first.user("nobody").verifier.salt == second.user("nobody").verifier.salt


def test_no_secret_is_in_a_repr(configure):
    config = configure(user("a", milvus_token="a:s3cret"), {"tls.folder": "tls"})
    shown = f"{config!r} {load_policy(config)!r}"
    assert not [word for word in ("s3cret", "SCRAM", "PRIVATE", "stored_key") if word in shown]


def test_failures_count_across_workers_and_slow_only_their_source():
    first = SharedMemory.create(2)
    second = SharedMemory(first.descriptor, 1)
    for memory in (first, second) * 10:
        Throttle(memory, "2001:db8::1", "alice").failed()
    assert Throttle(first, "2001:db8::2", "alice").delay() == 2
    assert Throttle(first, "2001:db8::1", "bob").delay() == 0
    assert Throttle(first, "192.0.2.1", "alice").delay() == 0
    for number in range(10):
        Throttle(second, "2001:db8::1", f"user{number}").failed()
    assert Throttle(first, "2001:db8::1", "bob").delay() > 0


def test_guesses_on_many_connections_queue_up():
    async def guess(throttle):
        await asyncio.gather(*[throttle.wait() for _ in range(17)])

    throttle = Throttle(SharedMemory.create(1), "192.0.2.1", "alice")
    for _ in range(3):
        throttle.failed()
    started = time.monotonic()
    asyncio.run(guess(throttle))
    assert time.monotonic() - started > 2.9 * throttle.delay() > 0
