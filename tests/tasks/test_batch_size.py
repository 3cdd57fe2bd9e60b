import pytest
from hypothesis import given
from hypothesis import strategies as st

from gossipfl.tasks.batch_size import BatchSize


@pytest.mark.parametrize(
    ("samples", "nodes", "skew", "size", "gain"),
    [
        (600_000, 1, 0, 64, 1),
        (75_000, 8, 0, 64, 1),
        (75_000, 8, 1, 8, 8),
        (150_000, 4, 0.5, 32, 2),
        (8_000, 1, 0, 16, 1),
        (4_000, 4, 0, 8, 4),
        (100, 4, 1, 4, 1),
    ],
)
def test_skewed_nodes_divide_the_batch_and_a_small_set_gets_a_small_one(samples, nodes, skew, size, gain):
    sizes = BatchSize(4, 64)
    sizes.adapt(samples, nodes, skew)
    assert (sizes.current, sizes.step_gain) == (size, gain)


@given(st.integers(1, 2**20), st.floats(0, 1e12), st.integers(1, 1000), st.floats(0, 1))
def test_a_size_that_the_user_gave_is_kept(size, samples, nodes, skew):
    sizes = BatchSize(size, size)
    sizes.adapt(samples, nodes, skew)
    assert (sizes.current, sizes.step_gain) == (size, 1)
