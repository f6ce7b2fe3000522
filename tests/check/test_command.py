"""The deep check as a command: what it says, and what it leaves."""

import signal
import uuid

import grpc
import pytest

from proxy.check.areas import AREAS
from tests.support.deep import checking, deep_check, report_of
from tests.support.engine import collections, embedded_only
from tests.support.operator import user
from tests.support.proxy import start_proxy
from tests.support.relay import Relay

pytestmark = embedded_only
SYSTEM = "_pgmilvus_system"
slow = pytest.mark.releases


@pytest.fixture
def database(sdk):
    """An empty database, which `sdk` is using."""
    sdk.create_database(name := f"d{uuid.uuid4().hex}")
    sdk.use_database(name)
    yield name
    for each in sdk.list_collections():
        sdk.drop_collection(each)
    sdk.use_database("default")
    sdk.drop_database(name)


@pytest.fixture
def server(milvus_uri):
    with Relay(milvus_uri, "v2.6.26") as relay:
        yield relay


def test_all_holds_beside_a_proxy_with_the_same_folder_ports_and_logins(tmp_path):
    folder, config = tmp_path / "data.db", tmp_path / "config.toml"
    config.write_text(user("tester", read_only=True))
    with start_proxy(folder, "--config", config) as proxy:
        before = sorted(folder.rglob("*"))
        settings = {"port": proxy.port, "ops_port": proxy.port, "workers": 2}
        report = deep_check(folder, flags=["--config", config], **settings)
        assert proxy.process.poll() is None
        assert sorted(folder.rglob("*")) == before
    assert report.verdicts == dict.fromkeys(AREAS, "holds"), report.output + report.errors
    assert "not in this release" not in report.output
    assert "Checking paging" in report.errors
    assert report.status == 0


def test_a_wrong_answer_is_shown_and_nothing_else_is_touched(server, sdk, database):
    sdk.create_collection("precious", 2)
    server.faults.add("rerank_functions_are_ignored")
    server.fail("DropCollection", 65535, times=1)  # so that SQL leaves a table behind
    login = {"milvus_token": "root:hunter2", "password": "swordfish"}
    report = deep_check(server.uri, "rerankers", "writes", flags=["--database", database], **login)

    assert report.verdicts == {"rerankers": "differs", "writes": "holds"}, report.errors
    assert report.status == 1
    statement, gave, right = report.output.split("statements\n")[1].splitlines()[:3]
    assert "reranker = 'decay'" in statement
    assert gave.startswith("      gave:  ")
    assert right.startswith("      right: SELECT ")
    assert not any(each in report.output + report.errors for each in ("hunter2", "swordfish"))
    assert sdk.list_collections() == ["precious"]
    asked = {m for m, each in server.requests if getattr(each, "collection_name", 0) == "precious"}
    assert asked <= {
        "DescribeCollection",
        "DescribeIndex",
        "ListAliases",
        "GetCollectionStatistics",
    }


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=slow)])
def test_a_signal_in_the_midst_of_create_table_leaves_nothing(server, sdk, database, number):
    server.delay("CreateCollection", 1)
    with checking(server.uri, flags=["--database", database]) as process:
        assert server.held.wait(60)
        process.send_signal(number)
        report = report_of(process)
    assert (report.status, report.verdicts) == (130, {}), report.errors
    assert server.sent("DropCollection")
    assert sdk.list_collections() == []


@slow
def test_a_signal_among_the_writes_leaves_no_alias_and_no_sequence(server, sdk, database):
    server.delay("CreateAlias", 1)
    with checking(server.uri, "writes", flags=["--database", database]) as process:
        assert server.held.wait(60)
        assert SYSTEM in sdk.list_collections()
        process.terminate()
        assert report_of(process).status == 130
    assert sdk.list_collections() == []


@slow
def test_a_second_signal_gives_up_and_names_what_is_left(server, sdk, database):
    server.delay("Search", 600)
    with checking(server.uri, "searches", flags=["--database", database]) as process:
        assert server.held.wait(60)
        process.send_signal(signal.SIGINT)
        next(line for line in process.stderr if line.startswith("Stopping"))
        process.send_signal(signal.SIGINT)
        report = report_of(process)
    [left] = collections(sdk)
    assert report.status == 130
    assert f"{left.rpartition('_')[0]}_* may be left" in report.errors
    assert "Traceback" not in report.errors


@slow
def test_it_says_what_it_could_not_remove(server, sdk, database):
    server.fail("DropCollection", grpc.StatusCode.PERMISSION_DENIED)
    report = deep_check(server.uri, "searches", flags=["--database", database])
    assert (report.status, report.verdicts) == (1, {"searches": "holds"})
    assert f"{collections(sdk)[0].rpartition('_')[0]}_* may be left" in report.errors


@slow
def test_the_sequences_of_others_stay(server, sdk, database, proxy):
    server.delay("CreateAlias", 3)
    with (
        checking(server.uri, "writes", flags=["--database", database]) as process,
        proxy.connect(dbname=database) as db,
    ):
        assert server.held.wait(60)
        db.execute("CREATE TABLE theirs (id serial PRIMARY KEY); INSERT INTO theirs DEFAULT VALUES")
        assert report_of(process).status == 0
    assert sorted(sdk.list_collections()) == [SYSTEM, "theirs"]


@slow
@pytest.mark.parametrize("code", [grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAVAILABLE])
def test_a_denial_or_an_outage_is_not_a_difference(server, sdk, database, code):
    server.fail("Search", code)
    report = deep_check(server.uri, "searches", flags=["--database", database])
    assert (report.status, report.verdicts) == (1, {})
    assert "cannot go on" in report.errors
    assert sdk.list_collections() == []


@slow
def test_only_the_proxy_can_say_that_a_release_lacks_something(milvus_uri):
    with Relay(milvus_uri, "v2.3.5") as relay:
        report = deep_check(relay.uri, "rerankers")
    assert (report.status, report.verdicts) == (0, {"rerankers": "not in this release"})
    with Relay(milvus_uri, "v2.6.26", ["no_hybrid_search"]) as relay:
        assert deep_check(relay.uri, "rerankers").verdicts == {"rerankers": "differs"}


def test_an_unknown_area_is_refused(tmp_path):
    report = deep_check(tmp_path / "data.db", "typos")
    assert report.status == 1
    assert "types, conditions" in report.errors
