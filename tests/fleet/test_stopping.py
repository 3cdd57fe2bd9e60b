"""A node that is told to stop while a transfer hangs."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gossipfl.store.checkpoints import Checkpoints
from testbed.processes import GOSSIPFL, wait_until
from tests.fleet.conftest import ArrayNode

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("ss"), reason="needs iproute2")]

ARRAYS = {"seed": 0, "shape": (600_000,)}  # a vector, whose exchanges are dense
PATIENT = {"wait_for": 2, "timeout": 1e6, "log_level": "debug"}
# The model of array_node.py, with its first weights.
TASK = """
import numpy as np, torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x @ self.b

model = Model()
model.w = torch.nn.Parameter(torch.tensor(np.random.default_rng(0).normal(size=600_000)).float())
model.b = torch.nn.Parameter(torch.zeros(3))
rows = torch.utils.data.TensorDataset(torch.ones(10_000, 3), torch.ones(10_000))
train_data = torch.utils.data.DataLoader(rows, 10, num_workers=1)
"""


def weights_have_moved(*nodes):
    ports = " or ".join(f"sport = :{each.await_event('node up')['port']}" for each in nodes)
    sockets = subprocess.run(["ss", "-tin", ports], capture_output=True, text=True, check=True).stdout
    return any(int(count) > 200_000 for count in re.findall(r"bytes_(?:received|acked):(\d+)", sockets))


def stop_in_mid_transfer(ours, node, how, *, children_too=False):
    """Returns the processes that it had started."""
    peer = node("peer", {**PATIENT, "max_bandwidth": 0.1}, target=1, **ARRAYS)  # minutes for one model
    wait_until(lambda: ours.rows() or ArrayNode(ours, Path("ours")).now()["steps"], "a step")
    wait_until(lambda: weights_have_moved(ours, peer), "a transfer")
    peer.process.send_signal(signal.SIGSTOP)
    listed = Path(f"/proc/{ours.process.pid}/task/{ours.process.pid}/children")
    children = listed.read_text().split() if listed.exists() else []
    ours.process.send_signal(how)
    for pid in children * children_too:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), how)
    ours.exit_code()
    assert ours.events("exchange failed", detail="this node is leaving") and not ours.events("exchanged")
    assert Checkpoints(ours.state / "checkpoints").newest(pytest.fail).provenance.work > 0
    socket.create_server(("127.0.0.1", ours.await_event("node up")["port"])).close()
    return children


@pytest.mark.parametrize("children_too", [True, pytest.param(False, marks=pytest.mark.long)])
def test_sigterm_ends_a_run_with_a_checkpoint_no_children_and_a_free_port(start, node, children_too):
    Path("task.py").write_text(TASK)
    ours = start("ours", *GOSSIPFL, "run", Path("task.py").absolute(), epochs=1e6, **PATIENT)
    workers = stop_in_mid_transfer(ours, node, signal.SIGTERM, children_too=children_too)
    # The loader's worker may print a traceback of its own, if it was handing a batch over just then.
    assert ours.exit_code() == 1 and "gossipfl: Interrupted" in ours.log
    assert not re.search(r"KeyboardInterrupt|gossipfl/.*\.py", ours.log.replace(sys.prefix, ""))
    assert workers and not any(Path("/proc", pid).exists() for pid in workers)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_or_the_scripts_own_handler_ends_a_join_likewise(node, how):
    stop_in_mid_transfer(node("ours", PATIENT, rate=0, exit_on_sigterm=True, **ARRAYS), node, how)
