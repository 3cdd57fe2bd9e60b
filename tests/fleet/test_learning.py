"""Fleets of real processes that find each other by mDNS on loopback."""

import hashlib
import json
import subprocess

import pytest
from safetensors.numpy import load_file

from testbed.processes import GOSSIPFL, wait_until
from tests.fleet.conftest import finish


def test_a_fleet_spends_its_budget_and_ends_on_one_model_weighted_by_samples(node):
    nodes = [
        node(name, {"wait_for": 3}, target=target, samples=samples, epochs=4)
        for name, target, samples in (("a", 0, 1000), ("b", 0, 1000), ("c", 1, 4000))
    ]
    results = [each.result() for each in nodes]
    for each, result in zip(nodes, results):
        file = each.state / "model.safetensors"
        assert (
            result["model_sha256"]
            == hashlib.sha256(file.read_bytes()).hexdigest()
            == results[0]["model_sha256"]
        )
        assert result["agreed_with"] == sorted({"a", "b", "c"} - {each.name})
        assert each.printed("final") == load_file(file)["w"].mean() == pytest.approx(2 / 3, abs=0.08)
        assert result["exchanges"] > 3 and result["bytes_sent"] > 0 and result["seconds"] > 0
        assert each.rows()[-1]["progress"] == 1
    assert 24_000 <= sum(result["samples_trained"] for result in results) < 30_000


def test_nodes_with_the_same_data_count_it_once(node):
    nodes = [node(name, {"wait_for": 2}, samples=2000, epochs=4, data_id="same") for name in "ab"]
    assert 8000 <= sum(each.result()["samples_trained"] for each in nodes) < 12_000


def test_more_nodes_than_neighbours_still_agree(node):
    nodes = [node(f"n{index}", {"wait_for": 7}, target=index % 2) for index in range(7)]
    for each in nodes:
        each.until(
            lambda state: len(state["peers"]) == 6 and 0.2 < state["mean"] < 0.7 and state["steps"] > 300
        )
    assert all(len(result["agreed_with"]) == 6 for result in finish(*nodes))


@pytest.mark.parametrize(("bits", "share_of_float32"), [(4, 1 / 7), (8, 1 / 3.7), (32, 1.02)])
def test_bits_sets_the_size_of_a_dense_exchange(node, bits, share_of_float32):
    options = {"wait_for": 2, "bits": bits, "log_level": "debug"}
    a, b = (
        node(name, options, target=target, shape=(600_000,), rate=1e-3) for target, name in enumerate("ab")
    )
    sent = a.await_event("exchanged", first_contact=False)["bytes_sent"]
    assert 600_000 * bits / 8 < sent < 2_400_000 * share_of_float32
    finish(a, b)


def test_a_newcomer_starts_from_the_fleets_model_and_dilutes_nothing(node):
    first = node("first", target=5)
    first.until(lambda state: state["mean"] > 4.99)
    newcomers = [node(f"new{index}", {"wait_for": 4}, target=5, rate=0) for index in range(3)]
    assert all(each.printed("first") > 4.99 for each in newcomers)
    assert first.until(lambda state: len(state["peers"]) == 3)["mean"] > 4.99
    finish(first, *newcomers)


def test_a_node_that_ends_early_follows_the_rest_of_the_training(node):
    early, late = node("early", {"wait_for": 2}, target=0), node("late", {"wait_for": 2}, target=8)
    early.train_on(20)
    early.stop()
    assert early.await_event("waiting for peers to finish")["detail"] == "late"
    late.until(lambda state: state["mean"] > 7.99)
    finish(early, late)
    assert early.printed("final") > 7.99


def test_a_node_with_no_samples_says_so_and_gets_the_result(node):
    empty = node("empty", samples=0, epochs=1)
    empty.await_event("no samples")
    trainer = node("trainer", target=3, samples=4000, epochs=1)
    assert empty.result()["model_sha256"] == trainer.result()["model_sha256"]
    assert empty.printed("final") == pytest.approx(3, abs=0.1)


def test_finish_timeout_lets_a_node_leave_and_it_gets_the_result_later(node):
    hasty = node("hasty", {"wait_for": 2, "finish_timeout": 0.5}, epochs=1e6)
    slow = node("slow", {"wait_for": 2}, target=1)
    hasty.train_on(20)
    hasty.stop()
    assert (hasty.result()["agreed_with"], hasty.result()["final"]) == ([], False)
    assert "slow" in hasty.events("finish timed out")[0]["detail"]
    slow.await_event("peer left")
    hasty = node("hasty", epochs=1e6)
    hasty.train_on(5)
    assert not hasty.events("already finished")
    finish(hasty, slow)


def test_one_peer_address_reveals_the_whole_fleet_without_mdns(node):
    first = node("a", {"no_mdns": 1})
    options = {"no_mdns": 1, "peer": f"localhost:{first.await_event('node up')['port']}"}
    others = [node(name, options) for name in "bc"]
    others[0].until(lambda state: state["peers"] == ["a", "c"])
    others[1].until(lambda state: state["peers"] == ["a", "b"])
    finish(first, *others)


def test_status_shows_every_node_and_never_counts_as_one(node):
    def status():
        done = subprocess.run([*GOSSIPFL, "status", "--json"], capture_output=True, text=True)
        return {row["node"]: row for row in json.loads(done.stdout)["nodes"]}

    a, b = node("a", epochs=1000), node("[b]old", epochs=1000)
    a.until(lambda state: state["peers"] and b.now()["steps"] > 100)
    rows = status()
    assert {name: row["state"] for name, row in rows.items()} == {"a": "training", "[b]old": "training"}
    assert all(0 < row["progress"] < 1 for row in rows.values())
    table = subprocess.run([*GOSSIPFL, "status"], capture_output=True, text=True, check=True).stdout
    assert "[b]old" in table and table.count("training") == 2
    b.kill()
    wait_until(lambda: status()["[b]old"]["state"] == "dead", "the killed node to show as dead")
    assert [event["peer"] for event in a.events("peer found")] == ["[b]old"]
