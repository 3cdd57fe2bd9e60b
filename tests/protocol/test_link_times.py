import pytest

from gossipfl.protocol.link_times import LinkTimes


def dense_in_1000(transfer, dense_seconds):
    """Of that many exchanges, one after another, with steps of 30 ms."""
    times, now, count = LinkTimes(0, round_trip=0.001), 0.0, 0
    for _ in range(1000):
        dense = times.dense_due(now, 0.03, 8)
        seconds = dense_seconds if dense else 0.02 + transfer
        now, count = now + seconds, count + dense
        times.note(seconds, seconds, 0.02, now, dense=dense)
    return count


@pytest.mark.parametrize(
    ("transfer", "dense_seconds", "least", "most"),
    [(0.001, 0.025, 950, 1000), (0.01, 0.1, 10, 50), (0.08, 0.7, 0, 0)],
)
def test_a_link_is_dense_always_now_and_then_or_never_by_what_it_can_afford(
    transfer, dense_seconds, least, most
):
    assert least <= dense_in_1000(transfer, dense_seconds) <= most
