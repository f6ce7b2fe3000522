import re
from pathlib import Path

import pytest

from proxy.config import Config, load_config, setting_names
from proxy.errors import StartupError

ROOT = Path(__file__).parent.parent


def test_flags_override_variables_which_override_the_file(tmp_path):
    file = tmp_path / "pgmilvus.toml"
    file.write_text('host = "::1"\nport = 1\n[milvus]\nuri = "a.db"\nload_on_use = true\n')
    variables = {"PGMILVUS_PORT": "2", "PGMILVUS_MILVUS_URI": "b.db", "PGMILVUS_TEST_URI": "x"}
    config = load_config(file, variables, {"port": 3, "host": None})
    assert (config.host, config.port) == ("::1", 3)
    assert (config.milvus.uri, config.milvus.load_on_use) == ("b.db", True)


@pytest.mark.parametrize(
    ("text", "variables", "words"),
    [
        ("prot = 1", {}, "prot"),
        ("[milvus]\ntokn = 'secret'", {}, "tokn"),
        ("state_folder = 'secret'", {}, "state_folder is for a Milvus server"),
        ("port = 70000", {}, "port"),
        ("port = ", {}, "line 1"),
        ("milvus = 'a.db'", {"PGMILVUS_MILVUS_URI": "b.db"}, r"\[milvus\]"),
        ("", {"PGMILVUS_MILVUS_URL": "secret"}, "PGMILVUS_MILVUS_URI"),
    ],
)
def test_mistakes_are_named_without_their_values(tmp_path, text, variables, words):
    file = tmp_path / "pgmilvus.toml"
    file.write_text(text + "\n")
    with pytest.raises(StartupError, match=words) as caught:
        load_config(file, variables, {})
    assert "secret" not in str(caught.value)


def test_the_example_file_holds_the_defaults():
    assert load_config(ROOT / "config.example.toml", {}, {}) == Config()


@pytest.mark.parametrize("name", list(setting_names()))
def test_every_setting_is_documented(name):
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert f"`{name}`" in docs
    key = name.rpartition(".")[2]
    assert re.search(rf"^(# )?(\[+)?{key}\b", (ROOT / "config.example.toml").read_text(), re.M)
