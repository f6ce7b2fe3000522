"""Passwords, as a real server checks them."""

import psycopg
import pytest

from tests.support.proxy import start_proxy


@pytest.fixture(scope="module")
def ann(sdk):
    """A user without any role, whose password holds the colon that ends a name in a token."""
    sdk.create_user("login_ann", "pass:word")
    yield {"user": "login_ann", "password": "pass:word"}
    sdk.drop_user("login_ann")


@pytest.fixture(scope="module")
def passing_on(milvus_uri, tmp_path_factory):
    """A proxy that has Milvus check each login. Its URI is spelt so that it gets no token."""
    folder = tmp_path_factory.mktemp("tls")
    with start_proxy(f"{milvus_uri}/", login="milvus", tls_folder=folder) as proxy:
        yield proxy


def test_milvus_checks_the_password(passing_on, ann):
    for login in ann, {"user": "root", "password": "Milvus"}:
        with passing_on.connect(**login) as db:
            assert db.execute("SELECT current_user").fetchone() == (login["user"],)


@pytest.mark.parametrize("user", ["login_ann", "nobody"])
def test_a_wrong_password_and_an_unknown_user_look_alike(passing_on, ann, user):
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        passing_on.connect(user=user, password="not-the-one")


def test_a_wrong_token_is_named_but_not_shown(milvus_uri, tmp_path):
    settings = {"user": "tester", "password": "ours", "milvus_token": "root:not-the-one"}
    with (
        start_proxy(f"{milvus_uri}/", log=tmp_path / "log", **settings) as proxy,
        pytest.raises(psycopg.OperationalError, match="refused the credentials") as caught,
    ):
        proxy.connect()
    assert "not-the-one" not in f"{caught.value} {(tmp_path / 'log').read_text()}"
