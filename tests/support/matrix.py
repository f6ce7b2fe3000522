"""`pytest --release v2.5.26` runs tests on that release, as the relay plays it.

Tests that would not meet the relay, or would run twice, are then left out. A test of what the
release lacks is not skipped: it must end in a refusal that names the release.
"""

import inspect

import pytest

from tests.support.engine import embedded_only
from tests.support.proxy import refused
from tests.support.relay import faults_of


def refused_with(*faults):
    """Mark a test that a release with one of these faults must refuse."""
    return pytest.mark.refused_with(*faults)


@pytest.fixture(scope="session")
def played(pytestconfig):
    """The faults that the `proxy` fixture meets."""
    return _played(pytestconfig)


def _played(config):
    return faults_of(release) if (release := config.getoption("release")) else set()


def pytest_addoption(parser):
    parser.addoption("--release", help="the release of Milvus that the relay plays for all tests")


def pytest_configure(config):
    config.addinivalue_line("markers", f"refused_with: {refused_with.__doc__}")


def pytest_collection_modifyitems(config, items):
    if config.getoption("release"):
        config.hook.pytest_deselected(items=[each for each in items if _is_left_out(each)])
        items[:] = [each for each in items if not _is_left_out(each)]


def _is_left_out(item):
    is_twin = hasattr(item, "callspec") and item.callspec.params.get("either_proxy") == "proxy"
    has_own_proxy = "milvus_uri" in inspect.signature(item.function).parameters
    return is_twin or has_own_proxy or embedded_only.mark in item.iter_markers()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    marked = [name for mark in pyfuncitem.iter_markers("refused_with") for name in mark.args]
    if _played(pyfuncitem.config).isdisjoint(marked):
        return (yield)
    with refused("0A000", pyfuncitem.config.getoption("release")):
        yield
    return True
