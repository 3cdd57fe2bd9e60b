"""The log level and crash dumps, as a program sets them."""

import faulthandler
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import gossipfl
from gossipfl.node.exchange import conversation
from gossipfl.observe.logs import make_log
from gossipfl.protocol.link_times import LinkTimes
from gossipfl.store.model_file import read_model
from testbed.processes import wait_until

ALONE = {"samples": 1, "no_mdns": True}


@pytest.fixture(autouse=True)
def as_before():
    yield
    gossipfl.set_log_level(None)
    gossipfl.enable_crash_dumps(None)


def test_the_level_reaches_running_and_later_nodes_until_it_is_taken_back():
    lines = []
    running = make_log("error", "text", lines.append)
    gossipfl.set_log_level("DEBUG")
    running.debug("one")
    gossipfl.set_log_level(logging.WARNING)
    later = make_log("debug", "text", lines.append)
    later.info("unheard")
    gossipfl.set_log_level(None)
    running.warning("unheard")
    later.debug("two", shapes={"w": (2, 3)}, send={"seconds": 0.123456, "bytes": 5})
    one, two = (line.partition("] ")[2].strip() for line in lines)
    assert (one, two) == ("one", "two shapes={'w': [2, 3]} send={'seconds': 0.1235, 'bytes': 5}")


@pytest.mark.parametrize("level", ["loud", "", 15, 10.0, True, ["debug"]])
def test_a_wrong_level_is_refused(level):
    with pytest.raises(gossipfl.UsageError, match="debug, info, warning, error"):
        gossipfl.set_log_level(level)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("file",), "it is a file"),
        (("file/a",), "Not a directory"),
        ((3,), "path"),
        (("d", "no"), "True or False"),
    ],
)
def test_a_wrong_place_for_dumps_is_refused_before_any_crash(arguments, cause):
    Path("file").touch()
    with pytest.raises(gossipfl.UsageError, match=cause):
        gossipfl.enable_crash_dumps(*arguments)


def test_the_programs_logging_signals_and_hooks_are_left_alone(fleet):
    def surroundings():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        hooks = sys.excepthook, threading.excepthook, faulthandler.is_enabled()
        return handlers, hooks, logging.root.level, list(logging.root.handlers)

    before = surroundings()
    gossipfl.set_log_level("debug")
    gossipfl.enable_crash_dumps("dumps", include_weights=True)
    with gossipfl.join({"w": np.ones(3)}, **ALONE) as node:
        node.step(1)
        assert surroundings() == before
    assert not os.listdir("dumps")


def test_debugging_turned_on_in_a_run_shows_shapes_and_stages_which_were_not_timed_before(
    fleet, capsys, monkeypatch
):
    events = []

    def logged(name):
        a.step(1), b.step(1)
        events.extend(json.loads(line) for line in capsys.readouterr().err.splitlines() if line)
        return [event for event in events if event["event"] == name and event["peer"] == "b"]

    def join(name, value):
        model = {"w": np.full((600, 500), value, np.float32), "b": np.zeros(3, np.float32)}
        monkeypatch.setattr(LinkTimes, "dense_due", lambda *_: False)
        options = {"node": name, "project": name, "log_format": "json", "finish_timeout": 0}
        return model, gossipfl.join(model, samples=1000, **options)

    (first, a), (second, b) = join("a", 0), join("b", 0)
    with pytest.raises(KeyError), a, b:
        with monkeypatch.context() as patch:
            patch.setattr(conversation, "time", None)
            patch.setattr(conversation, "messages", None)
            second["w"] += 1
            wait_until(lambda: logged("mixing") or first["w"][0, 0] > 0.1, "a mix")
        assert not [event for event in events if event["level"] in ("debug", "error")]
        gossipfl.set_log_level("debug")
        wait_until(lambda: logged("pull applied") and logged("exchange stages"), "a mix in the log")
        raise KeyError  # leaves at once

    names = [event["event"] for event in events if event.get("peer") == "b"]
    assert names.index("tensor shapes") < names.index("mixing") < names.index("exchange stages")
    ours = {event["event"]: event for event in reversed(events) if event.get("peer") == "b"}
    assert ours["tensor shapes"]["shapes"] == {"w": [600, 500], "b": [3]}
    found = ours["exchange stages"]
    for stage in ("handshake", "snapshot", "encode", "send", "receive", "decode"):
        assert found[stage]["seconds"] > 0 and found[stage]["bytes"] > 0
    assert found["encode"]["bytes"] == found["send"]["bytes"] < first["w"].nbytes / 4
    assert found["receive"]["bytes"] == found["decode"]["bytes"]


@pytest.mark.parametrize("with_weights", [False, True])
@pytest.mark.parametrize("by", ["call", "option"])
def test_a_crash_leaves_state_and_stacks_never_the_key_and_weights_only_on_request(fleet, by, with_weights):
    key, model = os.environ["GOSSIPFL_KEY"], {"w": np.ones(3)}
    options = {"crash_dumps": "dumps", "crash_weights": with_weights} if by == "option" else {}
    with pytest.raises(RuntimeError), gossipfl.join(model, node="orin", **ALONE, **options) as node:
        if by == "call":
            gossipfl.enable_crash_dumps("dumps", include_weights=with_weights)
        node.step(5)
        model["w"][1] = np.nan
        raise RuntimeError(f"the program quotes {key} and {key.upper()}")
    (path,) = Path("dumps").glob("*.json")
    dump = json.loads(path.read_text())
    assert key[5:] not in path.read_text().lower() and "quotes <key> and <key>" in dump["error"][-1]
    assert (dump["node"]["node"], dump["options"]["name"]) == ("orin", fleet)
    assert dump["totals"]["samples_trained"] == 5 and dump["layout"]["tensors"][0]["shape"] == [3]
    assert "test_a_crash_leaves_state" in "".join(dump["threads"]["MainThread"])
    assert any("state.py" in "".join(stack) for stack in dump["tasks"].values())
    assert len(os.listdir("dumps")) == 1 + with_weights
    if with_weights:
        np.testing.assert_equal(read_model(path.with_suffix(".safetensors")).tensors["w"], [1, np.nan, 1])


def test_weights_that_cannot_be_read_do_not_hide_the_crash(fleet, capsys):
    gossipfl.enable_crash_dumps("dumps", include_weights=True)
    model = {"w": np.ones(3)}
    with pytest.raises(KeyError, match="batch"), gossipfl.join(model, **ALONE):
        model.clear()
        raise KeyError("batch")
    assert len(os.listdir("dumps")) == 1 and "crash weights not written" in capsys.readouterr().err


def test_a_command_that_is_aborted_leaves_its_stacks_and_one_that_ends_leaves_nothing():
    program = """
import os, pathlib, resource
from gossipfl.observe.crashes import tracing_fatal_signals
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def train(): os.abort()
with tracing_fatal_signals(pathlib.Path("calm")): pass
with tracing_fatal_signals(pathlib.Path("dumps")): train()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGABRT
    (file,) = Path("dumps").iterdir()
    assert "in train" in file.read_text() and not os.listdir("calm")
