"""Sidecars and their trainers as real processes, of which either may die."""

import signal
import stat
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from testbed.processes import wait_until
from tests.device.boards import NANO, heat, plant
from tests.fleet.test_boards import row_of
from tests.sidecar.assembled import client


def assert_ends_with_the_model_of(side, trainer):
    result = side.result()
    assert trainer.exit_code() == 0, trainer.log
    assert trainer.printed("final") == pytest.approx(load_file(side.state / "model.safetensors")["w"].mean())
    return result


@pytest.mark.extras
def test_python_36_trains_with_an_ordinary_node_through_a_sidecar_that_has_no_torch(
    sidecar, trainer, node, python36
):
    old = trainer("old", python36, target=1, epochs=2)
    side, new = sidecar("old", wait_for=2), node("new", {"wait_for": 2}, target=3, epochs=2)
    old.until(lambda state: state["peers"] == ["new"] and state["progress"] > 0)
    assert "torch" not in Path(f"/proc/{side.process.pid}/maps").read_text()
    assert stat.S_IMODE((old.folder / "gossipfl.sock").stat().st_mode) == 0o600

    result = assert_ends_with_the_model_of(side, old)
    assert result["model_sha256"] == new.result()["model_sha256"] and result["agreed_with"] == ["new"]
    assert result["samples_trained"] == 10 * old.now()["steps"] and 1.2 < old.printed("final") < 2.8
    assert not (old.folder / "gossipfl.sock").exists()


def test_steps_go_on_while_the_sidecar_is_frozen_or_dead_and_each_side_comes_back(sidecar, trainer, node):
    side, first, peer = sidecar("a"), trainer("a", target=1), node("b", target=3)
    first.until(lambda state: state["mean"] > 1.2)

    side.process.send_signal(signal.SIGSTOP)
    first.train_on(100)
    side.kill()
    first.until(lambda state: state["peers"] == [])
    assert first.train_on(20) and "The sidecar is gone" in first.log
    side = sidecar("a", "--fresh")  # as a restart policy would repeat it
    first.until(lambda state: state["peers"].count("b") and "The sidecar is back" in first.log)
    assert side.events("resumed") and not side.events("old state set aside")

    first.train_on(250)
    first.kill()
    assert "without leaving its block" in side.await_event("trainer gone")["detail"]
    second = trainer("a", target=1, exit_on_sigterm=True)
    assert second.printed("first") > 0.5 and len(side.events("resumed")) == 2
    second.train_on(5)
    second.process.terminate()
    wait_until(lambda: len(side.events("trainer gone")) == 2, "the goodbye")
    assert "with an exception" in side.events("trainer gone")[1]["detail"]

    third = trainer("a", target=1)
    third.train_on(5)
    third.stop()
    peer.stop()
    assert assert_ends_with_the_model_of(side, third)["model_sha256"] == peer.result()["model_sha256"]


def test_a_new_sidecar_goes_on_from_the_live_model_and_counts_the_steps_that_it_missed(sidecar):
    side, model = sidecar("a", no_mdns=1), {"w": np.zeros(4, np.float32)}
    arguments = {"samples": 100, "epochs": 1, "socket": "a/gossipfl.sock"}
    with pytest.raises(KeyError), client.join(model, **arguments) as node:
        model["w"] += 1
        node.step(10)
        raise KeyError
    with client.join(model, **arguments) as node:
        node.step(20)
        side.process.terminate()  # it must not wait long for a step that does not come
        assert side.exit_code() == 1 and list((side.state / "checkpoints").iterdir())
        model["w"] += 1
        node.step(69)
        assert (node.progress, node.done) == (0.99, False)
        node.step(1)
        assert node.done
        side = sidecar("a", no_mdns=1, wait_for=2)
    assert side.result()["samples_trained"] == side.result()["fleet_samples_trained"] == 100
    assert model["w"].tolist() == load_file(side.state / "model.safetensors")["w"].tolist() == [2] * 4


def test_one_sidecar_outlasts_bad_arguments_a_second_trainer_divergence_and_finished_runs(sidecar, capsys):
    side, model = sidecar("a", "--stay", no_mdns=1), {"w": np.ones(4, np.float32)}

    def join(model=model, **arguments):
        return client.join(model, **{"samples": 10, "socket": "a/gossipfl.sock", **arguments})

    huge = {"w": np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), (2**29 + 1,), (0,))}
    for arguments, kind, text in [
        ({"wait_fro": 2}, TypeError, 'Did you mean "wait_for"'),
        ({"samples": -1}, client.UsageError, "samples must be"),
        ({"bits": 5}, client.UsageError, "bits must be"),
        ({"config": "a.toml"}, client.UsageError, "--config"),
        ({"snapshots_on": "gpu"}, client.UsageError, "no GPU"),
        ({"model": {"w": np.full(4, np.nan)}}, client.UsageError, "unusable before any training"),
        ({"model": huge}, client.UsageError, "the limit is 536,870,912"),
    ]:
        with pytest.raises(kind, match=text), join(**arguments):
            pass

    with pytest.raises(ZeroDivisionError), join(samples=np.int64(10)) as node:
        with pytest.raises(client.UsageError, match="already has a trainer"), join():
            pass
        model["w"][0] = np.nan
        wait_until(lambda: node.step(1) or np.isfinite(model["w"]).all(), "the rollback")
        model["w"] += 6
        node.step(1)
        raise ZeroDivisionError

    model["w"][:] = 0
    with join(epochs=1) as node:
        assert model["w"].tolist() == [7] * 4
        node.step(10)
    side.await_event("staying")
    with pytest.raises(client.UsageError, match="another model"), join({"v": np.ones(2)}):
        pass
    with join(epochs=1) as node:
        assert node.done and "This run has finished" in capsys.readouterr().err
    with join({"v": np.ones(2)}, fresh=True, name="other") as node:
        node.step(1)
    assert list(load_file(side.state.with_name("other") / "model.safetensors")) == ["v"]
    wait_until(lambda: len(side.events("staying")) == 3, "the last stay")
    side.process.terminate()
    assert side.exit_code() == 0 and "Traceback" not in side.log


def test_a_jetson_says_that_it_trains_on_its_cpu_and_holds_its_trainer_while_hot(sidecar, trainer, tmp_path):
    torch = pytest.importorskip("torch")
    board = plant(tmp_path / "board", NANO)
    side = sidecar("nano", sysroot=board)
    with pytest.raises(KeyError), client.join(torch.nn.Linear(2, 2), samples=1, socket="nano/gossipfl.sock"):
        raise KeyError
    assert "model.cuda()" in side.await_event("training on the CPU")["detail"]

    nano = trainer("nano")
    nano.train_on(5)
    heat(board, 95)
    wait_until(lambda: "Training is paused" in nano.log, "the pause")
    side.await_event("too hot")
    steps = nano.now()["steps"]
    heat(board, 93)
    row_of("nano", lambda row: row.board.celsius == 93)
    assert nano.now()["steps"] == steps
    heat(board, 60)
    nano.train_on(5)
    assert side.events("cooled down") and len(side.events("training on the CPU")) == 1
