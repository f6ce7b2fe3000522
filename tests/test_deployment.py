"""What the image and the compose file promise, as far as it shows without Docker."""

import re
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from proxy.config import load_config
from proxy.errors import StartupError
from proxy.server.auth.policy import load_policy

ROOT = Path(__file__).parent.parent
DOCKERFILE = (ROOT / "Dockerfile").read_text()
COMPOSE = (ROOT / "docker-compose.yml").read_text()
IMAGE_VARIABLES = dict(re.findall(r"^(?:ENV| +) (PGMILVUS_\w+)=(\S+)", DOCKERFILE, re.MULTILINE))
COMPOSE_VARIABLES = dict(re.findall(r'^ +(PGMILVUS_\w+): "?(.*?)"?$', COMPOSE, re.MULTILINE))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_image_keeps_its_data_and_certificate_on_the_volume():
    config = load_config(None, IMAGE_VARIABLES, {})
    [volume] = re.findall(r"^VOLUME (\S+)", DOCKERFILE, re.MULTILINE)
    assert config.milvus.is_embedded
    assert Path(config.milvus.uri).parent == Path(config.tls.folder).parent == Path(volume)
    assert f"- pgmilvus:{volume}\n" in COMPOSE


@pytest.mark.parametrize("variables", [{}, COMPOSE_VARIABLES], ids=["embedded", "server"])
def test_the_journals_are_on_the_volume(monkeypatch, variables):
    monkeypatch.setenv("XDG_STATE_HOME", re.findall(r" XDG_STATE_HOME=(\S+)", DOCKERFILE)[0])
    [volume] = re.findall(r"^VOLUME (\S+)", DOCKERFILE, re.MULTILINE)
    assert load_config(None, IMAGE_VARIABLES | variables, {}).journal_folder.is_relative_to(volume)


def test_the_image_does_not_start_without_a_password():
    with pytest.raises(StartupError, match="PGMILVUS_PASSWORD"):
        load_policy(load_config(None, IMAGE_VARIABLES, {}))


def test_the_image_does_not_run_as_root():
    last_stage = DOCKERFILE.rpartition("\nFROM ")[2]
    assert int(re.findall(r"^USER (\d+)", last_stage, re.MULTILINE)[-1]) > 0


def test_compose_has_no_default_password():
    assert re.fullmatch(r"\$\{PGMILVUS_PASSWORD:\?.*\}", COMPOSE_VARIABLES["PGMILVUS_PASSWORD"])


def test_compose_needs_only_a_password_for_login_and_tls(tmp_path):
    variables = IMAGE_VARIABLES | COMPOSE_VARIABLES | {"PGMILVUS_PASSWORD": "chosen"}
    config = load_config(None, variables, {"tls.folder": str(tmp_path)})
    policy = load_policy(config)
    assert policy.requires_tls and policy.certificate
    assert list(policy.users) == ["pgmilvus"]
    assert not config.milvus.is_embedded and config.milvus.load_on_use


def test_compose_publishes_only_the_proxy():
    port = load_config(None, IMAGE_VARIABLES, {}).port
    assert re.findall(r"^ +ports:(.*(?:\n +- .*)*)", COMPOSE, re.MULTILINE) == [
        f'\n      - "{port}:{port}"'
    ]
    assert "network_mode" not in COMPOSE


def test_the_workflow_tries_each_supported_line_and_the_release_of_compose():
    workflow = (ROOT / ".github/workflows/test.yml").read_text()
    [default] = re.findall(r"milvusdb/milvus:\$\{MILVUS_TAG:-(.*)\}", COMPOSE)
    tags = re.findall(r"milvus: \[(.*)\]", workflow)[0].split(", ")
    assert [tag.rpartition(".")[0] for tag in tags] == ["v2.5", "v2.6", "v3.0"]
    assert default in tags


IN_THE_IMAGE = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["embed"]


@pytest.mark.parametrize("needed", list(map(Requirement, IN_THE_IMAGE)), ids=str)
def test_the_pins_satisfy_the_project(needed):
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert canonicalize_name(needed.name) in pins, "run `make pins`"
    assert pins[canonicalize_name(needed.name)] in needed.specifier, "run `make pins`"


@pytest.mark.parametrize("name", ["wire", "values", "copy", "sql"])
def test_the_fuzz_targets_take_their_seeds(name):
    target = import_module(f"fuzz.{name}")
    assert target.SEEDS
    for seed in target.SEEDS:
        target.check(seed)
