"""The short form of `./dev soak`, in which each client does each act once a round."""

import pytest
from soak import good, rounds, unruly


def test_a_short_soak(start_server, device, tmp_path):
    server = start_server(device, state_dir=tmp_path)
    counts = rounds.soak(server, clients=8, rounds=3, seconds=0, seed=0)
    assert counts.total() == 8 * 3 * len(good.ACTS + unruly.ACTS)
    server.stop()
    assert server.process.returncode == 0


@pytest.mark.parametrize(
    ("threads", "growth"),
    [([1, 2, 3, 4, 5, 6, 7, 8], 3), ([1, 5, 5, 5, 5, 5, 5, 5], 0), ([5, 5, 5, 5, 5, 9, 5, 9], 0)],
    ids=["leak", "warm-up", "spikes"],
)
def test_only_a_lasting_rise_is_growth(threads, growth):
    assert rounds.growth([{"threads": count} for count in threads], "threads") == growth
