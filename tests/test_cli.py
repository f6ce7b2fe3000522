import subprocess

from proxy.server.auth.scram import Verifier
from tests.support.proxy import PGMILVUS, start_proxy


def run(*arguments, cwd, stdin=""):
    command = [*PGMILVUS, *arguments]
    return subprocess.run(command, cwd=cwd, input=stdin, capture_output=True, text=True, timeout=90)


def test_the_embedded_engine_starts_and_stops_with_the_proxy(tmp_path):
    for _ in range(2):  # the second start needs the folder's lock to be free
        with start_proxy(tmp_path / "data.db") as proxy:
            assert "does not exist" in proxy.psql("-c", "TABLE nothing").stderr
        assert proxy.process.returncode == 0


def test_without_a_login_only_loopback_is_served(tmp_path):
    done = run("serve", "--host", "0.0.0.0", cwd=tmp_path)
    assert done.returncode == 1
    assert "loopback" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_port_in_use_is_explained(tmp_path, proxy, milvus_uri):
    done = run("serve", "--milvus", milvus_uri, "--port", str(proxy.port), cwd=tmp_path)
    assert done.returncode == 1
    assert "--port" in done.stderr


def test_the_demo_shows_a_search_and_leaves_nothing(tmp_path):
    done = run("demo", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "ORDER BY HYBRID" in done.stdout
    assert "Laksa" in done.stdout
    assert list(tmp_path.iterdir()) == []


def test_password_makes_a_verifier(tmp_path):
    verifier = Verifier.parse(run("password", cwd=tmp_path, stdin="a b \n").stdout.strip())
    assert verifier == Verifier.of("a b ", verifier.salt)
    assert "empty" in run("password", cwd=tmp_path, stdin="\n").stderr


def test_check_passes_a_sound_setup(tmp_path, relay):
    done = run("check", "--milvus", relay.uri, cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert f"ok   Milvus: {relay.release}" in done.stdout
    assert "ok   companion: PostgreSQL" in done.stdout
    assert "ok   state folder: " in done.stdout


def test_check_says_what_to_fix(tmp_path, relay):
    (tmp_path / "config.toml").write_text(
        'state_folder = "config.toml"\n[companion]\nprograms = "nowhere"'
    )
    relay.fail("ListDatabases", 1400, times=1)
    done = run("check", "--milvus", relay.uri, "--config", "config.toml", cwd=tmp_path)
    milvus, state, companion = [
        line for line in done.stdout.splitlines() if line.startswith("FAIL")
    ]
    assert done.returncode == 1
    assert "milvus.token" in milvus
    assert "state_folder" in state
    assert "Install" in companion
