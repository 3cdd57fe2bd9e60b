"""Device keys and orders, with real processes on hosts of their own, and a laptop with the fleet key."""

import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gossipfl
from gossipfl.errors import UsageError
from gossipfl.net.orders import sign_order
from gossipfl.net.signing import Signer
from gossipfl.net.transport import Target, request
from gossipfl.options.definitions import NodeOptions
from gossipfl.options.resolving import resolve
from gossipfl.protocol import wire
from gossipfl.protocol.messages import Command, Receipt, Rollback
from gossipfl.protocol.orders import Kind, Order, SignedOrder
from gossipfl.remote.observer import observe
from gossipfl.store.keys import default_key_file, parse_key
from testbed.processes import GOSSIPFL, wait_until
from tests.cli.inline import command, refused
from tests.fleet.test_versions import give_data, result

pytestmark = pytest.mark.slow


class Laptop:
    def __init__(self, lan, start):
        self._lan, self._start, self._hosts, self._numbers = lan, start, {}, itertools.count()
        self._invite = functools.lru_cache(None)(invite)

    def host(self, name):
        return self._hosts.get(name) or self._hosts.setdefault(name, self._lan.add_host())

    def board(self, name, script="watching_node.py", *arguments, **options):
        """Named only by its device key."""
        program = (sys.executable, Path(__file__).with_name(script), *arguments)
        return self._start(
            name, *program, host=self.host(name), key=self._invite(name), node="", port=7470, **options
        )

    def run(self, *arguments, on="laptop", **options):
        done = self._start(
            f"command-{next(self._numbers)}", *GOSSIPFL, *arguments, host=self.host(on), **options
        )
        return done.exit_code(), done.output, done.log

    def json(self, *arguments):
        code, output, log = self.run(*arguments, "--json", "--wait", 30)
        assert code == 0, log
        return json.loads(output)

    def connections(self, name):
        """The addresses with which that host has one open."""
        listing = self.host(name).popen(
            ["ss", "-Htn", "state", "established"], stdout=subprocess.PIPE, text=True
        )
        return {line.split()[3].rpartition(":")[0] for line in listing.communicate()[0].splitlines()}


@pytest.fixture
def laptop(lan, start):
    return Laptop(lan, start)


def invite(name):
    done = command("invite", name)
    assert (done.code, done.err, done.out.count("\n")) == (0, "", 1)
    return done.out.strip()


def test_a_revoked_device_is_cut_off_for_good_also_by_a_node_that_was_off(laptop):
    def board(name):
        return laptop.board(name, "array_node.py", json.dumps({"seed": 0, "pause": 0.02}))

    ash, birch, cedar, thief = map(board, ("ash", "birch", "cedar", "thief"))
    for node in (ash, birch, cedar, thief):
        node.await_event("peer found", peers=3)
    stolen = {"on": "thief", "key": invite("thief")}
    assert laptop.run("pull", **stolen)[0] == 0
    cedar.kill()

    code, output, log = laptop.run("revoke", "thief", "--json", "--wait", 2)
    assert code == 0 and json.loads(output)["obeyed"] == ["ash", "birch"], log
    assert json.loads(output)["not_heard"] == ["cedar"]
    honest = {laptop.host(name).address for name in ("ash", "birch")}
    wait_until(lambda: not honest & laptop.connections("thief"), "its connections to end", 10)
    assert "revoked" in thief.await_event("peer refused")["detail"]

    for node in (ash, birch, thief):
        node.kill()
    ash, cedar = board("ash"), board("cedar")
    assert cedar.await_event("device revoked")["peer"] == "thief"
    for node in (ash, cedar):
        node.kill()
    birch, cedar = board("birch"), board("cedar")
    cedar.await_event("peer found", peer="birch")
    for asking in ("pull", "status", "versions"):
        code, output, log = laptop.run(asking, "--peer", laptop.host("cedar").address, **stolen)
        assert code == 1 and "revoked" in log and "birch" not in output
    thief = board("thief")
    thief.await_event("peer refused")
    assert not thief.events("peer found") and not cedar.events("peer found", peer="thief")


def test_a_device_that_was_off_obeys_pause_train_and_rollback_once_each_and_in_order(laptop):
    def board(name):
        """A round's score depends on which board takes more of its steps, so none is held back for it."""
        wait_for = 1 if Path(name, "runs").exists() else 3
        return laptop.board(name, watch=True, min_interval=0, max_drop=1, wait_for=wait_for)

    for name in "abc":
        give_data(name, 3)
    a, b, c = map(board, "abc")
    for node in (a, b, c):
        node.await_event("finished", version=1)
    first = result(a)
    assert first["final"] and set(first["work_by_node"]) == set("abc")
    assert set(laptop.json("versions")["versions"][0]["metrics_by_node"]) == set("abc")
    c.process.send_signal(signal.SIGINT)
    assert c.exit_code() == 0

    paused = laptop.json("pause", "--node", "c")
    assert (paused["obeyed"], paused["not_heard"]) == ([], ["c"])
    give_data("a", 1)
    a.await_event("finished", version=2)
    assert laptop.json("train", "--epochs", 2)["obeyed"] == ["a", "b"]
    for node in (a, b):
        node.await_event("finished", version=3)
    work = [sum(each["work_by_node"].values()) for each in laptop.json("versions")["versions"]]
    assert 2 * 200 * 0.9 <= work[2] - work[1] < 3 * 200
    assert laptop.run("rollback", 1)[0] == 0

    c = board("c")
    c.await_event("order obeyed", kind="rollback")
    assert [each["kind"] for each in c.events("order obeyed")] == ["pause", "train", "rollback"]
    c.await_event("model taken", detail="the fleet was rolled back")
    c.kill()
    c = board("c")
    c.await_event("staying")
    nodes = {each["node"]: each for each in laptop.json("status")["nodes"]}
    assert {each["model_sha256"] for each in nodes.values()} == {first["model_sha256"]}
    assert nodes["c"]["paused"] and not (c.events("order obeyed") or c.events("run reopened"))

    laptop.json("resume")
    assert laptop.json("train", "--fresh")["obeyed"] == ["a", "b", "c"]
    for node in (a, b, c):
        wait_until(lambda node=node: result(node)["version"] > 3, lambda node=node: node.log)
    assert result(c)["final"] and sum(result(c)["work_by_node"].values()) < work[1] + 200
    assert laptop.json("stop")["obeyed"] == ["a", "b", "c"]
    assert all("Stopped by an order" in node.log for node in (a, b, c) if node.exit_code())
    assert not any(node.events("message refused") for node in (a, b))


def test_a_command_says_what_it_cancels_and_the_laptop_remembers_what_it_revoked(start, fleet, monkeypatch):
    def watching(name, **options):
        give_data(name, 3)
        return start(
            name, sys.executable, Path(__file__).with_name("watching_node.py"), watch=True, **options
        )

    ash, thief = watching("ash", wait_for=2), watching("thief", wait_for=2, key=invite("thief"))
    for node in (ash, thief):
        node.await_event("finished", version=1)
    assert command("pause").code == 0
    assert [command("train", "--epochs", count, "--wait", 0.01).err for count in (3, 1)] == ["", ""]
    said = command("rollback", 1).err
    assert "cancels `train --epochs 3`" in said and "cancels `train --epochs 1`" in said
    assert len(ash.events("order cancelled")) == 2

    assert command("revoke", "thief").code == 0
    ash.await_event("device revoked")
    ash.kill()
    monkeypatch.setattr("gossipfl.remote.observer._HINT_SECONDS", 0.0)
    for _ in ("from the laptop's own file", "from a state folder"):
        done = command("status")
        assert done.code == 1 and "thief" not in done.out
        assert '"thief" is revoked' in command("invite", "thief").err
        for file in default_key_file().parent.glob("revoked-*.json"):
            file.unlink()
        monkeypatch.setenv("GOSSIPFL_PROJECT", str(ash.state.parent))


def test_invite_says_when_it_makes_the_fleet_key():
    first, second = command("invite", "orin-1"), command("invite", "orin-2")
    assert str(default_key_file()) in first.err and first.out.count("\n") == 1 and not second.err


def test_a_paused_own_loop_waits_in_step_and_loses_nothing(node):
    task = {"epochs": 6, "seed": 0, "pause": 0.01}
    ash = node("ash", {"wait_for": 2, "finish_timeout": 60}, **task)
    birch = node("birch", {"wait_for": 2, "key": invite("birch")}, **task)
    birch.train_on(20)
    assert json.loads(command("pause", "--json", "--wait", 30).out)["obeyed"] == ["ash", "birch"]
    wait_until(lambda: command("status", "--wait", 30).out.count("paused") == 2, "the status")
    steps = [each.now()["steps"] for each in (ash, birch)]
    time.sleep(1)
    assert steps == [each.now()["steps"] for each in (ash, birch)]
    assert "Obeyed     ash, birch" in command("resume", "--wait", 30).out
    results = [each.result() for each in (ash, birch)]
    assert results[0]["model_sha256"] == results[1]["model_sha256"] and all(each["final"] for each in results)
    assert sum(results[0]["work_by_node"].values()) >= 0.97 * 6 * 2000


def test_stop_ends_a_run_with_0_and_is_not_obeyed_again_nor_by_a_newcomer(start, digits):
    def run(name):
        return start(
            name, *GOSSIPFL, "run", "--data", digits, "--model", "mlp", "--epochs", 5000, "--device", "cpu"
        )

    ash = run("ash")
    wait_until(ash.rows, lambda: ash.log)
    assert json.loads(command("stop", "--json", "--wait", 30).out)["obeyed"] == ["ash"]
    assert (
        ash.exit_code() == 0 and "Stopped by an order" in ash.log and not (ash.state / "result.json").exists()
    )
    ash, birch = run("ash"), run("birch")
    assert ash.await_event("resumed")["work"] > 0
    wait_until(birch.rows, lambda: birch.log)
    assert ash.process.poll() is None and not birch.events("order obeyed")


def test_forged_and_replayed_orders_and_those_of_a_device_key_are_refused_and_logged(
    node, monkeypatch, fleet
):
    ash = node("ash")
    ash.train_on(1)
    genuine = sign_order(Signer(parse_key(os.environ["GOSSIPFL_KEY"], "")), Order(5, Kind.RESUME, fleet))
    forged = SignedOrder(wire.encode(Order(6, Kind.STOP, fleet)), genuine.signature)

    def send(*sent):
        async def work(observer):
            (seen,) = (await observer.poll(30)).nodes
            async with observer.client.open(Target.of(seen.member)) as channel:
                return [(await request(channel, each, Receipt, 30)).refusal for each in sent]

        return observe(resolve(NodeOptions, {}), work)

    refusals = send(Command(genuine), Command(genuine), Command(forged))
    assert refusals == ["", "it is replayed", "the fleet key has not signed it"]
    monkeypatch.setenv("GOSSIPFL_KEY", invite("thief"))
    assert send(Command(genuine), Rollback("ab")) == ["a device key cannot give orders"] * 2
    assert len(ash.events("order refused")) == 3 and ash.train_on(5)
    for arguments in (["pause"], ["train"], ["invite", "x"], ["revoke", "ash"]):
        assert "needs the fleet key" in refused(*arguments)
    with pytest.raises(UsageError, match="needs the fleet key"), gossipfl.join(
        {"w": np.ones(3)}, samples=1, fresh=True
    ):
        pass
