"""Starting again: finished runs, more epochs, --fresh and --stay."""

import signal

import pytest
from safetensors.numpy import load_file

from testbed.processes import wait_until
from tests.fleet.conftest import finish


def test_rerunning_a_finished_run_says_so_and_changes_nothing(node):
    first = node("a", target=1, epochs=1)
    result = first.result()
    (first.state / "model.safetensors").unlink()
    again = node("a", target=1, epochs=1)
    assert again.result() == result
    assert (first.state / "model.safetensors").exists() and again.printed("final") == first.printed("final")
    detail = again.events("already finished")[0]["detail"]
    assert "fresh=True" in detail and "raise epochs" in detail


def test_more_epochs_train_a_finished_fleet_further(node):
    for epochs in (2, 5):
        nodes = [node(name, {"wait_for": 2}, target=1, epochs=epochs) for name in "ab"]
        results = [each.result() for each in nodes]
        assert results[0]["model_sha256"] == results[1]["model_sha256"]
        assert 2000 * epochs <= results[0]["fleet_samples_trained"] < 2000 * epochs + 3000
    assert nodes[0].printed("first") > 0.8


def test_fresh_sets_the_old_run_aside_and_starts_anew(node):
    first = node("a", target=9, epochs=4)
    first.result()
    again = node("a", {"fresh": 1}, target=0, epochs=1)
    assert again.result()["samples_trained"] == 1000 and abs(again.printed("first")) < 0.2
    assert load_file(first.state / "previous/1/model.safetensors")["w"].mean() == first.printed("final")


def test_fresh_nodes_restart_a_running_fleet_together(node):
    old = node("old", target=9, rate=0.05)
    old.until(lambda state: state["mean"] > 8.9)
    fresh = [node(name, {"fresh": 1}, target=0) for name in "ab"]
    assert "--fresh" in old.await_event("model taken")["detail"]
    assert min(each.printed("first") for each in fresh) < 1
    (kept,) = (old.state / "versions").glob("*.safetensors")
    assert load_file(kept)["w"].mean() > 8.9
    old.until(lambda state: len(state["peers"]) == 2)
    finish(old, *fresh)


def test_a_node_that_returns_after_the_finish_gets_the_result_from_one_that_stayed(node):
    stayer, absent = (
        node("stayer", {"wait_for": 2, "stay": 1}, epochs=6),
        node("absent", {"wait_for": 2}, epochs=6),
    )
    absent.train_on(120)
    absent.process.send_signal(signal.SIGINT)
    absent.exit_code()
    stayer.await_event("staying")
    absent = node("absent", epochs=6)
    result = absent.result()
    assert result["agreed_with"] == ["stayer"] and absent.now()["steps"] == 0
    stayer.process.send_signal(signal.SIGINT)
    assert stayer.result()["model_sha256"] == result["model_sha256"]


def test_a_node_that_stays_moves_on_to_a_longer_runs_result(node):
    stayer = node("stayer", {"stay": 1}, epochs=1)
    stayer.await_event("staying")
    result = node("keen", target=5, epochs=2).result()
    assert result["agreed_with"] == ["stayer"] and result["samples_trained"] == 2000
    wait_until(lambda: len(stayer.events("finished")) == 2, "the second result")
    stayer.process.send_signal(signal.SIGINT)
    assert stayer.result()["model_sha256"] == result["model_sha256"]


def test_a_short_finished_run_does_not_end_a_longer_one_that_has_the_same_seed(node):
    node("short", epochs=1, seed=0).result()
    long = node("long", target=5, samples=100_000, epochs=1, seed=0)
    long.train_on(300)
    short = node("short", target=5, epochs=1, seed=0)
    assert short.printed("first") > 4 and not short.events("already finished")
    short.train_on(20)
    assert long.train_on(20)["progress"] < 1 and not long.events("model taken")
    finish(short, long)


def test_new_data_reopens_a_finished_run(node):
    node("stayer", {"stay": 1}, epochs=1).await_event("staying")
    newcomer = node("newcomer", samples=2000, epochs=1)
    result = newcomer.result()
    assert newcomer.events("run reopened")
    assert (result["samples_trained"], result["fleet_samples_trained"]) == (2000, 3000)


@pytest.mark.parametrize("seed", [0, 1])
def test_fresh_on_a_device_with_no_state_outranks_an_earlier_fresh_run(node, seed):
    node("old", {"fresh": 1}, target=9, epochs=3, seed=0).result()
    old = node("old", target=9, epochs=1000, seed=0)
    old.train_on(1)
    new = node("new", {"fresh": 1, "wait_for": 2}, rate=0, epochs=1000, seed=seed)
    assert abs(new.printed("first")) < 4
    assert "--fresh" in old.await_event("model taken")["detail"]
    finish(old, new)


def test_a_fresh_runs_result_stands_when_a_node_of_the_old_run_comes_up(node):
    for _ in range(2):
        old = node("old", {"fresh": 1}, target=9)
        old.train_on(20)
        old.process.send_signal(signal.SIGINT)
        old.exit_code()
    new = node("new", {"fresh": 1, "stay": 1}, epochs=1)
    new.await_event("staying")
    final = (new.state / "model.safetensors").read_bytes()
    old = node("old", {"wait_for": 3}, target=9)
    old.await_event("model taken")
    new.process.send_signal(signal.SIGINT)
    assert new.exit_code() == 0 and (new.state / "model.safetensors").read_bytes() == final
