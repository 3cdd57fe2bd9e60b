"""Real nodes that serve the dashboard."""

import hashlib
import socket

import numpy as np

from gossipfl.adapters.factory import adapt
from gossipfl.api.session import Session
from gossipfl.node.model.enrolment import Enrolment
from gossipfl.observe.logs import make_log
from gossipfl.options.definitions import NodeOptions
from gossipfl.options.resolving import resolve
from gossipfl.store.model_file import parse_model
from testbed.processes import GOSSIPFL, wait_until
from tests.cli.inline import refused
from tests.dashboard.helpers import get, overview, samples
from tests.fleet.watching_node import train_alone


def test_a_node_shows_a_peer_that_serves_nothing_and_why_it_rolled_back(node):
    ash = node("ash", {"dashboard": 1, "dashboard_port": 0, "wait_for": 2}, target=1, pause=0.02)
    url = ash.await_event("dashboard up")["url"]
    assert url.startswith("http://127.0.0.1:")
    overview(url, lambda fleet: fleet["verdict"]["title"] == "Waiting for 1 more node")
    assert get(url, "/healthz").status == 200
    wait_until(lambda: get(url, "/readyz").status == 200, "readiness while it waits for the other")

    birch = node("birch", target=2, pause=0.02)
    fleet = overview(url, lambda fleet: all(each["traffic"] and each["distance"] for each in fleet["nodes"]))
    assert fleet["links"] == [["ash", "birch"]] and fleet["servedBy"] == "ash"
    figures = samples(get(url, "/metrics").body)
    assert (
        figures["gossipfl_state", "ash", "training"] == 1 and figures["gossipfl_exchanges_total", "ash"] > 0
    )
    assert figures["gossipfl_fleet_nodes", "training"] == 2 and not any("birch" in key for key in figures)
    assert parse_model(get(url, "/model.safetensors").body).tensors["w"].shape == (40, 50)

    birch.spoil("nan")
    fleet = overview(url, lambda fleet: fleet["troubles"])
    assert fleet["verdict"]["title"] == "Training, but birch has diverged"
    (event,) = [event for event in fleet["events"] if event["what"] == "rolled back"]
    assert event["nodes"] == ["birch"] and "nan" in event["detail"]


def test_a_busy_port_is_one_line_and_bad_usage(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        laptop = start("laptop", *GOSSIPFL, "dashboard", "--dashboard-port", port)
        assert laptop.exit_code() == 2
    assert laptop.log.count("\n") == 1 and f"port {port}: it is in use" in laptop.log


def test_a_watching_node_is_healthy_while_it_waits_for_data_and_ready_from_its_first_model_on(fleet):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = resolve(
        NodeOptions, {"watch": True, "dashboard": True, "dashboard_port": port, "no_mdns": True}
    )

    def probes():
        return [get(f"http://127.0.0.1:{port}", path).status for path in ("/healthz", "/readyz")]

    with Session(options, make_log("error", "text")) as session:
        assert probes() == [200, 503]
        session.enrol(Enrolment(adapt({"w": np.ones(3)}, None), 10, epochs=1))
        assert probes() == [200, 200]


def test_with_no_key_the_dashboard_shows_a_stored_run_and_fails_without_one(start, monkeypatch, tmp_path):
    outcome, _ = train_alone(tmp_path / "laptop/runs", 3)
    monkeypatch.delenv("GOSSIPFL_KEY")
    assert "no fleet key" in refused("dashboard")
    served = start("laptop", *GOSSIPFL, "dashboard", "--dashboard-port", 0)
    url = wait_until(lambda: served.output, lambda: served.log).strip()
    overview(url, lambda fleet: fleet["hasModel"])
    assert hashlib.sha256(get(url, "/model.safetensors").body).hexdigest() == outcome.model_sha256
