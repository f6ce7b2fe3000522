from contextlib import contextmanager

import pytest

from tests.support.endpoint import KEY, running_endpoint
from tests.support.proxy import start_proxy


@pytest.fixture(scope="session")
def server():
    with running_endpoint() as running:
        yield running


@pytest.fixture
def endpoint(server):
    server.reset()
    return server


@pytest.fixture(scope="session")
def proxy_with(milvus_uri, server, tmp_path_factory):
    """Starts a proxy with the real model, and with the endpoint's models under the given names."""

    @contextmanager
    def start(**remote):
        folder = tmp_path_factory.mktemp("models")
        (folder / "key").write_text(f"{KEY}\n")
        lines = ['default_model = "small"', 'models.minilm.repository = "Xenova/all-MiniLM-L6-v2"']
        for name, model in remote.items():
            lines += [f"[models.{name}]", f'url = "{server.url}"', f'model = "{model}"']
            lines += [f'key_file = "{folder}/key"', "batch_size = 10"]
        (folder / "config.toml").write_text("\n".join(lines))
        flags = "--config", str(folder / "config.toml")
        with start_proxy(milvus_uri, *flags, milvus_consistency="Strong") as started:
            yield started

    return start


@pytest.fixture(scope="session")
def embedding_proxy(proxy_with):
    with proxy_with(small="small", twin="small", large="large") as started:
        yield started


@pytest.fixture
def db(embedding_proxy):
    with embedding_proxy.connect() as connection:
        yield connection


@pytest.fixture
def notes(db, name, endpoint):
    """Three rows, whose column `dense` has the model "small"."""
    db.execute(f"""
        CREATE TABLE {name} (
            id int PRIMARY KEY, title text DEFAULT 'on', body text, n int,
            dense vector(4) GENERATED ALWAYS AS (embed(title || ' ' || body)) STORED);
        INSERT INTO {name} (id, body) VALUES (1, 'ants'), (2, 'bees'), (3, 'cats')""")
    endpoint.reset()
    return name
