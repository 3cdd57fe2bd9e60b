"""What befalls a device while it trains. Nodes are threads of this process."""

import gc
import json
import os
import shutil
import socket
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gossipfl
from gossipfl.adapters.arrays import ArraysAdapter
from gossipfl.learning.tuning import Tuning
from gossipfl.net import limits
from gossipfl.net.advertiser import Advertiser
from gossipfl.node import sockets
from gossipfl.store.folder import StateFolder
from gossipfl.store.keys import new_key
from testbed.probes import tuned
from tests.shortages import disk_full, no_descriptors


def alone(model=None, **options):
    return gossipfl.join(model or {"w": np.ones(5000)}, **{"samples": 1, "no_mdns": True, **options})


def step_until(node, condition, pause=0.002):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        node.step(1)
        time.sleep(pause)


def train_and_break_off(value):
    """Returns the value that it resumed with."""
    model = {"w": np.zeros(5000)}
    with pytest.raises(SystemExit), alone(model) as node:
        resumed, model["w"][:] = model["w"][0], value
        node.step(1)
        sys.exit()
    return resumed


@pytest.fixture
def pulls(monkeypatch):
    """Counts them, over all nodes. Each exchange gives two."""
    count, apply = [0], ArraysAdapter.apply

    def counting(*arguments):
        count[0] += 1
        apply(*arguments)

    monkeypatch.setattr(ArraysAdapter, "apply", counting)
    return lambda: count[0]


def test_a_clock_that_jumps_from_1970_to_today_and_back_changes_nothing(together, pulls, monkeypatch, capsys):
    today = time.time()
    monkeypatch.setattr(time, "time", lambda: today if 10 <= pulls() < 20 else 1.0)

    def train(**options):
        # With few samples, a node that starts some steps later is a whole pass behind, and warns of that.
        with gossipfl.join({"w": np.ones(3)}, samples=10**6, **options) as node:
            step_until(node, lambda: pulls() >= 30 or not node.peers)
            return node.peers

    assert together(train, train) == [["n1"], ["n0"]]
    assert "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_eight_fresh_nodes_that_join_a_trained_one_at_once_catch_up_and_dilute_nothing(together, pulls):
    trained = {"w": np.zeros(5000)}
    with pytest.raises(SystemExit), alone(trained, project="n0") as node:
        trained["w"] += 5
        node.step(100_000)
        sys.exit()

    def weights_seen(**options):
        """From the moment that it has caught up."""
        model, seen = {"w": np.random.default_rng().normal(size=5000)}, set()

        def mixed_enough():
            if seen or (model["w"] == 5).all():
                seen.update((model["w"].min(), model["w"].max()))
            return seen and pulls() >= 30

        with gossipfl.join(model, samples=1000, **options) as node:
            step_until(node, mixed_enough, pause=0.05)
        return {*seen, *model["w"]}

    assert together(*[weights_seen] * 9) == [{5}] * 9


def test_a_full_disk_is_reported_leaves_no_partial_file_and_the_last_checkpoint_resumes(fleet, capsys):
    train_and_break_off(1)
    with disk_full(10_000):
        assert train_and_break_off(2) == 1
        assert "checkpoint not saved: Cannot write to" in capsys.readouterr().err
        with pytest.raises(gossipfl.GossipError, match="Cannot write the result"), alone() as node:
            node.step(1)
    files = [path.name for path in Path("runs", fleet).rglob("*.*")]
    assert sorted(files) == ["000001.safetensors", "folder.json"]
    assert train_and_break_off(3) == 1


def test_a_node_starts_where_no_temporary_folder_has_room(fleet, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/null/none")
    with alone() as node:
        node.step(1)
    with disk_full(100), pytest.raises(gossipfl.GossipError, match="Set TMPDIR"), alone():
        pass


def test_a_node_that_cannot_write_the_result_still_hands_it_over(together, fleet):
    ours, theirs = {"w": np.zeros(3)}, {"w": np.zeros(3)}

    def unwritable(**options):
        with pytest.raises(gossipfl.GossipError, match="Cannot write the result"), gossipfl.join(
            ours, samples=1, **options
        ) as node:
            Path("n0", fleet, "model.safetensors").mkdir()
            ours["w"] += 7
            node.step(1)

    def follower(**options):
        with gossipfl.join(theirs, samples=0, **{**options, "finish_timeout": 10}):
            pass

    together(unwritable, follower)
    assert json.loads(Path("n1", fleet, "result.json").read_text())["agreed_with"] == ["n0"]
    assert ours["w"].tolist() == theirs["w"].tolist() == [7, 7, 7]


def test_a_state_folder_that_is_deleted_is_made_again_with_its_lock_and_gets_the_result(fleet, capsys):
    state = Path("runs", fleet)
    with alone() as node:
        identity = (state / "folder.json").read_text()
        Path("runs").rename("moved")
        step_until(node, (state / "folder.json").exists)
        with pytest.raises(gossipfl.UsageError, match="locked"):
            StateFolder(state)
        shutil.rmtree("runs", ignore_errors=True)
    assert (state / "model.safetensors").exists() and (state / "folder.json").read_text() == identity
    assert "state folder made again" in capsys.readouterr().err


def test_a_node_writes_no_model_into_a_folder_that_has_become_another_nodes(fleet):
    other = StateFolder(Path("other", fleet))
    with pytest.raises(gossipfl.GossipError, match="is now another node's"), alone() as node:
        node.step(1)
        (other.path / "lock").rename(Path("runs", fleet, "lock"))
    other.close()
    assert not list(Path("runs").rglob("*.safetensors"))


def test_a_change_of_key_is_mentioned_once(fleet, capsys):
    other, warned = new_key().text, []
    for key in (os.environ["GOSSIPFL_KEY"], other, other):
        with alone(key=key) as node:
            node.step(1)
        warned.append("last used with another key" in capsys.readouterr().err)
    assert warned == [False, True, False]
    assert other[5:] not in Path("runs", fleet, "folder.json").read_text()


def test_running_out_of_descriptors_is_one_plain_warning(fleet, monkeypatch, capsys):
    monkeypatch.setattr(sockets, "ADDRESS_CHECK_SECONDS", 0.01)
    log = []
    with alone() as node, no_descriptors():
        step_until(node, lambda: log.append(capsys.readouterr().err) or "open files" in log[-1])
    assert "ulimit -n" in log[-1] and "Traceback" not in "".join(log)


def test_a_name_lookup_that_hangs_or_fails_holds_up_neither_training_nor_the_exit(fleet, monkeypatch, capsys):
    released, lookups = threading.Event(), []

    def look_up(name, *_, **__):
        lookups.append((name, threading.current_thread().daemon))
        if name == "hangs.invalid":
            released.wait(120)
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr("gossipfl.net.client.HANDSHAKE_SECONDS", 0.1)
    try:
        with alone(peer=["hangs.invalid", "fails.invalid"]) as node:
            step_until(node, lambda: lookups.count(("fails.invalid", True)) >= 2)
    finally:
        released.set()
    assert lookups.count(("hangs.invalid", True)) == 1
    assert "fails.invalid:7470 (Name or service not known)" in capsys.readouterr().err


def test_only_so_many_strangers_are_reported(fleet, monkeypatch, capsys):
    def beset(*arguments):
        for number in range(1000):
            arguments[-1](f"Stranger {number} holds another key.")
        return Advertiser(*arguments)

    monkeypatch.setattr(sockets, "Advertiser", beset)
    with alone() as node:
        node.step(1)
    assert capsys.readouterr().err.count("peer refused") == limits.MAX_INCOMPATIBLE_PEERS


@pytest.mark.slow
@tuned(Tuning(time_share=10.0))
@pytest.mark.long
def test_thousands_of_exchanges_leave_threads_descriptors_and_objects_flat(together, pulls):
    usage = []

    def train(measuring, **options):
        model = {"w": np.zeros(300, np.float32)}
        with gossipfl.join(model, samples=1, **options) as node:
            for exchanges in (100, 2000) if measuring else ():
                step_until(node, lambda: pulls() >= 2 * exchanges)  # noqa: B023
                gc.collect()
                usage.append((threading.active_count(), len(os.listdir("/dev/fd")), sys.getallocatedblocks()))
            step_until(node, lambda: len(usage) == 2)

    together(partial(train, True), partial(train, False))
    threads, descriptors, blocks = np.subtract(usage[1], usage[0])
    # The first checkpoint starts a thread on each node, and either may have a few more connections open.
    assert threads <= 2 and descriptors <= 8 and blocks < 1500, usage
