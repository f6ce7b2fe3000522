"""Two proxies take turns through a server, which has no fence."""

from tests.support.transfers import transfer_under_faults


def test_transfers_keep_their_sum_while_a_proxy_is_killed_and_stopped(milvus_uri, tmp_path):
    faults = ["kill", "stop"] * 2
    transfer_under_faults(milvus_uri, tmp_path, faults, lease_seconds=6, pause_seconds=4)
