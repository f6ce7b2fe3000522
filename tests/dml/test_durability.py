from benchmarks.durability import survive


def test_no_acknowledged_write_is_lost_in_a_kill(tmp_path):
    lost, writes = survive(tmp_path / "data", rounds=2, writes_per_round=50)
    assert not lost
    assert writes >= 100
