import numpy as np
import pytest

from gossipfl.learning.influence import mixing_weight
from gossipfl.learning.pace import Pace, time_share, training_lost
from gossipfl.learning.skew import Skew
from gossipfl.learning.tuning import Tuning
from gossipfl.weights.pull import Gap
from tests.protocol.helpers import row


def weights(*members):
    return [
        mixing_weight(member, [other for other in members if other is not member], Tuning())
        for member in members
    ]


@pytest.mark.parametrize("speed", [0.0, 50.0])
def test_at_equal_speeds_the_weight_is_the_sample_count(speed):
    members = [row(id, samples=n, speed=speed) for id, n in zip("abc", (100, 300, 0))]
    assert weights(*members) == [100, 300, 0]


@pytest.mark.parametrize(("speeds", "expected"), [((30.0, 10.0), [75, 25]), ((30.0, 0.0), [50, 50])])
def test_nodes_with_the_same_data_share_its_weight_by_speed_once_known(speeds, expected):
    assert weights(*(row(id, data_id="same", speed=s) for id, s in zip("ab", speeds))) == expected


def test_a_much_faster_node_with_other_data_has_its_influence_limited():
    fast, *slow = weights(row("a", speed=1000.0), *(row(id, speed=10.0) for id in "bcd"))
    assert 0 < fast < slow[0] / 2 and len(set(slow)) == 1


def paced(pace, rests, now=0.0):
    """Exchanges as early as the pace allows, and returns when the next one could start."""
    for rest in rests:
        pace.spend(rest, now)
        now += pace.wait(now)
    return now


@pytest.mark.parametrize("rest", [0.01, 0.1, 30.0])
def test_each_exchange_earns_its_rest(rest):
    assert paced(Pace(), [rest] * 300) == pytest.approx(300 * rest, rel=0.05)


def test_the_event_loops_time_counts_in_full_only_where_no_core_is_idle():
    assert [training_lost(1, 4, idle) for idle in (0, 0.5, 5)] == [5, 3, 2]


@pytest.mark.parametrize(
    ("skew", "their_speed", "expected"),
    [(0, 99, 0.027), (1, 10, 0.25), (1, 1, 0.25), (1, 20, 0.5), (1, 999, 1)],
)
def test_the_share_of_time_rises_with_the_skew_and_beside_a_faster_node(skew, their_speed, expected):
    share = time_share(row("a", speed=10.0), [row("b", speed=their_speed)], skew, Tuning())
    assert share == pytest.approx(expected)


@pytest.mark.parametrize(("steady", "expected"), [(0, 0), (1, 1)])
def test_gaps_that_keep_their_direction_are_skew_and_chance_is_not(steady, expected):
    rng, skew = np.random.default_rng(0), Skew(Tuning())
    assert (skew.level([]), skew.level([row("b")])) == (0, 1)
    direction, momentum = rng.normal(size=(2, 3000))
    for step in range(600):
        momentum = 0.9 * momentum + 0.44 * rng.normal(size=3000)
        skew.note("b", Gap(1, 2, 10, steady * direction + momentum, np.zeros(0)), step)
    assert skew.level([row("b")]) == expected


def test_a_new_node_may_dial_and_answer_at_once():
    assert Pace().wait(0) == 0 and Pace().may_answer(0)


def test_one_costly_exchange_does_not_stop_mixing_for_long():
    pace = Pace()
    now = paced(pace, [0.3] * 50)
    pace.spend(60, now)
    assert pace.wait(now) < 1


def test_idle_time_is_not_saved_up_and_a_node_deep_in_debt_does_not_answer():
    pace = Pace()
    now = paced(pace, [0.3] * 50) + 3600
    for _ in range(30):
        pace.spend(0.3, now)
    assert pace.wait(now) > 0 and not pace.may_answer(now)
    assert pace.may_answer(now + pace.wait(now))
