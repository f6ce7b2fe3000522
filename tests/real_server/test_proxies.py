"""Two proxies take turns through a server, which has no fence."""

import pytest

from tests.support import rivals
from tests.support.engine import TOKEN
from tests.support.proxy import refused, start_proxy
from tests.support.rivals import commits
from tests.support.transfers import transfer_under_faults


@pytest.mark.parametrize("settings", [{}, {"milvus_consistency": "Bounded"}], ids=str)
def test_no_update_is_lost_and_no_key_comes_twice(milvus_uri, db, name, settings):
    rivals.make_counters(db, name)
    with start_proxy(milvus_uri, **settings) as one, start_proxy(milvus_uri, **settings) as two:
        rivals.check_increments([one, two], name, 2)
        rivals.check_keys([one, two], name, range(1, 3))
        rivals.check_upserts([one, two], name, [3])


def test_who_may_not_keep_a_lease_can_be_the_only_writer(milvus_uri, db, sdk, name, tmp_path):
    rivals.make_counters(db, name)
    sdk.create_user("bea", "bea-secret")
    sdk.create_role("writers")
    sdk.grant_role("bea", "writers")
    for privilege in (privileges := ("Insert", "Query")):
        sdk.grant_privilege("writers", "Collection", privilege, name)

    def insert(**settings):
        with (
            start_proxy(f"{milvus_uri}/", login="milvus", tls_folder=tmp_path, **settings) as proxy,
            proxy.connect(user="bea", password="bea-secret") as bea,
        ):
            bea.execute(f"INSERT INTO {name} VALUES (1, 1, '[1,1]')")

    try:
        with refused("42501", "milvus.only_writer") as caught:
            insert()
        assert 'privilege Upsert on collection "_pgmilvus_system"' in str(caught.value)
        insert(milvus_only_writer="true")
        assert rivals.counters(db, name) == {0: 0, 1: 1}
    finally:
        for privilege in privileges:
            sdk.revoke_privilege("writers", "Collection", privilege, name)
        sdk.drop_user("bea")
        sdk.drop_role("writers")


def test_a_commit_is_listed_and_given_up(milvus_uri, db, sdk, name):
    rivals.make_counters(db, name)
    claim = {"subject": f"table {name}", "value": '{"state":"commits","proxy":"gone"}'}
    sdk.insert("_pgmilvus_system", claim | {"claim": f"table {name}/0123", "unused": [0, 0]})
    listed = commits(milvus_uri, milvus_token=TOKEN).splitlines()[-1]
    assert listed.split() == ["0123", "interrupted", "gone", "default", name]
    commits(milvus_uri, "--give-up", "0123", milvus_token=TOKEN)
    rivals.increment(db, name)


def test_transfers_keep_their_sum_while_a_proxy_is_killed_and_stopped(milvus_uri, tmp_path):
    faults = ["kill", "stop", "kill"]
    transfer_under_faults(milvus_uri, tmp_path, faults, lease_seconds=10, pause_seconds=4)
