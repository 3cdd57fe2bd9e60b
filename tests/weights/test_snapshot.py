import numpy as np

from gossipfl.weights.snapshot import LiveView, OutlinedState, Snapshot, copied


def test_a_snapshot_reuses_the_old_ones_memory_where_it_fits_and_may():
    names = ("fits", "reshaped", "retyped", "kept")
    old = {name: np.zeros(3, np.float32) for name in names}
    old["kept"].flags.writeable = False
    live = {name: np.ones(3, np.float32) for name in (*names, "new")}
    live.update(reshaped=np.ones((3, 2), np.float32).T, retyped=np.ones(3, np.float64))
    momentum = {"0": np.zeros((), np.float32)}

    view = LiveView(live, "outline", {"0": np.ones((), np.float32)})
    snapshot = view.copy_over(Snapshot(old, OutlinedState("", momentum)), copied)

    assert [name for name in names if old[name].any()] == ["fits"] and snapshot.tensors["fits"] is old["fits"]
    assert snapshot.optimizer.tensors["0"] is momentum["0"] and momentum["0"] == 1
    assert snapshot.optimizer.outline == "outline"
    for name, array in live.items():
        copy = snapshot.tensors[name]
        assert np.array_equal(copy, array) and copy.dtype == array.dtype and copy.flags.c_contiguous
        assert not np.shares_memory(copy, array)
