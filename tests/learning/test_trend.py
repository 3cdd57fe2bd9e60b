import pytest

from gossipfl.learning import trend
from gossipfl.learning.tuning import Tuning
from gossipfl.protocol.records import State
from tests.protocol.helpers import row


def part_carried(ours, others, step_gain=1):
    return trend.part_carried(ours, others, Tuning().max_trend, step_gain)


def twin(name, speed, **fields):
    return row(name, **{"speed": speed, "data_id": "same", "state": State.TRAINING, **fields})


@pytest.mark.parametrize(("speeds", "gain"), [((5,), 1), ((5, 5), 2), ((5, 5, 5), 3), ((10, 1), 121 / 101)])
def test_fed_back_on_itself_the_part_restores_the_sum_of_the_nodes_steps(speeds, gain):
    ours, *others = (twin(f"a{index}", speed) for index, speed in enumerate(speeds))
    assert 1 / (1 - part_carried(ours, others)) == pytest.approx(gain)


@pytest.mark.parametrize(("nodes", "step_gain", "gain"), [(2, 2, 1), (2, 4, 1), (4, 2, 2), (3, 1.5, 2)])
def test_steps_that_the_trainer_has_won_back_itself_are_not_won_back_twice(nodes, step_gain, gain):
    ours, *others = (twin(f"a{index}", 5) for index in range(nodes))
    assert 1 / (1 - part_carried(ours, others, step_gain)) == pytest.approx(gain)


@pytest.mark.parametrize("speeds", [(3, 1), (1, 3), (10, 1, 1, 1)])
def test_nothing_is_carried_where_fast_and_slow_nodes_each_take_all_the_steps_of_one_alone(speeds):
    ours, *others = (twin(f"a{index}", speed) for index, speed in enumerate(speeds))
    assert part_carried(ours, others, sum(speeds) / ours.speed) == pytest.approx(0)


def test_the_part_stays_well_below_one_in_a_large_fleet():
    assert 0.5 < part_carried(twin("a", 1), [twin("b", 1)] * 99) < 0.8


def test_nothing_is_carried_after_training_or_before_speeds_are_known():
    assert part_carried(twin("a", 1, state=State.FINISHING), [twin("b", 1), twin("c", 1)]) == 0
    assert part_carried(twin("a", 0), [twin("b", 0)]) == 0


def test_little_is_carried_after_a_long_break():
    assert trend.for_interval(0.5, 20) == 0.5 and trend.for_interval(0.5, 20_000) < 0.01
