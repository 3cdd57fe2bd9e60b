"""How a session ends when something goes wrong at an awkward moment."""

import threading

import numpy as np
import pytest

import gossipfl
from gossipfl.adapters.arrays import ArraysAdapter
from gossipfl.api.session import Session
from gossipfl.learning.default import DefaultRule
from gossipfl.node.model.enrolment import Enrolment
from gossipfl.node.model.state import ModelState
from gossipfl.observe.logs import make_log
from gossipfl.options.definitions import NodeOptions
from gossipfl.options.resolving import resolve
from testbed.probes import counting
from testbed.processes import wait_until


def test_ctrl_c_is_no_success_once_a_node_that_stayed_has_been_called_back_to_train(fleet):
    finished, ended = threading.Event(), threading.Event()

    class Interrupted(ArraysAdapter):
        def load(self, tensors):
            if finished.is_set():
                raise KeyboardInterrupt
            super().load(tensors)

    def train_further():
        assert finished.wait(60)
        node = gossipfl.join({"w": np.zeros(3)}, samples=10, epochs=10**6, pretrained=True, project="other")
        with pytest.raises(KeyError), node:
            wait_until(lambda: node.step(1) or ended.is_set(), "the other node to end")
            raise KeyError  # leaves at once

    peer = threading.Thread(target=train_further)
    peer.start()
    try:
        with Session(resolve(NodeOptions, {"stay": True}), make_log("error", "text")) as session:
            session.enrol(Enrolment(Interrupted({"w": np.ones(3)}), 10, epochs=1, resumable=True))
            session.step(10)
            with pytest.raises(KeyboardInterrupt):
                session.finish(lambda _: finished.set())
    finally:
        ended.set()
        peer.join()
    assert finished.is_set()


def test_a_last_save_that_fails_is_logged_and_still_lets_the_rule_release_the_model(
    fleet, monkeypatch, capsys
):
    async def fail(_):
        raise MemoryError

    node = gossipfl.join({"w": np.ones(3)}, samples=1, no_mdns=True)
    with counting(DefaultRule, "training_ended") as releases, pytest.raises(KeyError), node:
        node.step(1)
        monkeypatch.setattr(ModelState, "save", fail)
        raise KeyError
    assert sum(releases.values()) == 1
    log = capsys.readouterr().err
    assert "Out of memory" in log and "Traceback" not in log and "internal error" not in log
