"""Two proxies in front of the embedded engine, under pgbench."""

import pytest

from tests.support.transfers import transfer_under_faults


@pytest.mark.slow
def test_transfers_keep_their_sum_while_a_proxy_is_killed_and_stopped(milvus_uri, tmp_path):
    faults = ["kill", "stop"] * 3
    transfer_under_faults(milvus_uri, tmp_path, faults, lease_seconds=2, pause_seconds=1)
