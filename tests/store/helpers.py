import numpy as np

from gossipfl.protocol.provenance import Provenance
from gossipfl.store.checkpoints import Checkpoint, Totals
from gossipfl.weights.snapshot import OutlinedState, Snapshot
from tests.protocol.helpers import OURS, finished, trained
from tests.weights.helpers import layout_of


def checkpoint(work):
    tensors = {"w": np.full((2, 3), work, np.float32), "count": np.array(work), "empty": np.zeros((0, 2))}
    return Checkpoint(
        layout_of({"w": (2, 3), "empty": (0, 2)}, unmixed={"count": ()}, classes=("hat", "é")),
        finished(trained(Provenance(OURS), f=work), "cd", epochs=1.5),
        Totals(work, 3, 4000, 5.5),
        Snapshot(tensors, OutlinedState('[{"tensor": "0"}]', {"0": np.ones((3, 2), np.float32)})),
    )


def plain(tensors):
    return {name: (str(array.dtype), array.shape, array.tolist()) for name, array in tensors.items()}


def contents(saved):
    model, optimizer = saved.snapshot.tensors, saved.snapshot.optimizer
    return (
        saved.layout,
        saved.provenance,
        saved.totals,
        plain(model),
        optimizer.outline,
        plain(optimizer.tensors),
    )
