import hashlib
import json
import socket
import stat
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from gossipfl.errors import UsageError
from gossipfl.observe.dashboard import listener
from gossipfl.protocol.board import Board
from gossipfl.store.keys import new_key
from testbed.processes import wait_until
from tests.dashboard.helpers import Rows, get, overview, row, samples, serving
from tests.fleet.watching_node import train_alone

PRIVATE = ("/api/fleet", "/api/curves", "/api/versions", "/metrics", "/model.safetensors")
TOKEN = "0123456789abcdef"


def statuses(url, paths, **headers):
    return {get(url, path, **headers).status for path in paths}


def test_on_loopback_anyone_may_look_but_no_other_site():
    with serving(Rows(row("ash"))) as dashboard:
        url = dashboard.url
        assert statuses(url, PRIVATE) == statuses(url, PRIVATE, Host="localhost:9000") == {200}
        assert statuses(url, PRIVATE, Host="other.example") == {403}
        assert statuses(url, PRIVATE, Sec_Fetch_Site="cross-site") == {403}
        assert statuses(url, ("/../server.py", "/uplot/../../access.py", "/nothing")) == {404}
        assert get(url, "/api/fleet", "POST").status == 405
        assert "default-src 'none'" in get(url, "/").headers["Content-Security-Policy"]
    assert not Path("state").exists()


def test_beyond_loopback_a_token_is_made_kept_and_needed_for_all_but_probes_and_the_bare_page(monkeypatch):
    monkeypatch.setattr(listener, "is_loopback", lambda host: False)  # tests listen nowhere else
    with serving(Rows(row("ash"))) as dashboard:
        url, token = dashboard.url, Path("state/dashboard-token").read_text().strip()
        assert statuses(url, ("/healthz", "/readyz", "/", "/main.js"), Host="orin:7480") == {200}
        for wrong in ("", "Bearer", f"Bearer {token}0", f"Basic {token}", "Bearer é"):
            assert statuses(url, PRIVATE, Authorization=wrong) == {401}
        assert statuses(url, PRIVATE, Host="orin:7480", Authorization=f"Bearer {token}") == {200}
    assert stat.S_IMODE(Path("state/dashboard-token").stat().st_mode) == 0o600
    with serving(Rows()) as again:
        assert again.token == token


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_token_file_counts_on_loopback_too_however_it_was_saved(encoding):
    Path("token").write_bytes(f"{TOKEN}\r\n".encode(encoding))
    with serving(Rows(), token_file=Path("token")) as dashboard:
        assert get(dashboard.url, "/metrics").status == 401
        assert get(dashboard.url, "/metrics", Authorization=f"Bearer {TOKEN}").status == 200


@pytest.mark.parametrize(
    ("text", "complaint"),
    [(None, "Cannot read"), ("", "one token"), ("secret", "one token"), ("KEY", "holds a fleet key")],
)
def test_a_bad_token_file_is_refused_without_being_quoted(text, complaint):
    text = new_key().text if text == "KEY" else text
    if text is not None:
        Path("token").write_text(text)
    with pytest.raises(UsageError, match=complaint) as refusal, serving(Rows(), token_file=Path("token")):
        pass
    assert not text or text not in str(refusal.value).replace("another secret", "")


def test_a_busy_default_port_gives_way_to_a_free_one(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(listener, "DEFAULT_PORT", taken.getsockname()[1])
        with serving(Rows(), port=None) as dashboard:
            assert get(dashboard.url, "/healthz").status == 200
            assert get(dashboard.url, "/readyz").status == 503


def test_idle_connections_past_the_limit_make_room_for_a_probe():
    with serving(Rows()) as dashboard:
        idle = []
        for _ in range(listener.MAX_CONNECTIONS + 1):
            idle.append(socket.create_connection(("127.0.0.1", urlsplit(dashboard.url).port), timeout=30))
            assert get(dashboard.url, "/healthz").status == 200
        assert idle[0].recv(1) == b""
        for connection in idle:
            connection.close()


def test_one_model_is_sent_at_a_time_and_a_reader_that_gives_up_frees_the_turn():
    source = Rows(row("ash"), model=bytes(range(256)) * 2**17)
    with serving(source) as dashboard:
        with socket.create_connection(("127.0.0.1", urlsplit(dashboard.url).port)) as slow:
            slow.sendall(b"GET /model.safetensors HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b"200 OK" in slow.recv(100)
            assert b"Another download" in get(dashboard.url, "/model.safetensors").body
        wait_until(lambda: get(dashboard.url, "/model.safetensors").body == source.data, "the model")


def test_names_stay_text_in_metrics_and_json():
    name, shown = 'a"} 1\nfake{x="\\', 'a"} 1\\nfake{x="\\'
    rows = row(name, metrics={name: 2.0}, board=Board(celsius=61.5)), row("gone", "dead", loss=1.0)
    with serving(Rows(*rows)) as dashboard:
        figures = samples(get(dashboard.url, "/metrics").body)
        fleet = overview(dashboard.url, lambda fleet: fleet["nodes"])
    assert figures["gossipfl_metric", shown, shown] == 2 and figures["gossipfl_board_celsius", shown] == 61.5
    assert (
        figures["gossipfl_state", "gone", "dead"] == 1 and ("gossipfl_metric", "loss", "gone") not in figures
    )
    assert all(key[0].startswith("gossipfl_") for key in figures)
    assert {node["name"] for node in fleet["nodes"]} == {shown, "gone"}


def test_with_no_fleet_it_shows_the_local_state_folders_versions_and_gives_any_of_them(fleet):
    first, second = (train_alone("runs", target)[0].model_sha256 for target in (3, 1))
    Path("runs", fleet).rename("state")
    with serving(Rows(model=None)) as dashboard:
        url = dashboard.url
        seen = overview(url, lambda fleet: fleet["verdict"]["title"] == "Finished")
        versions = json.loads(get(url, "/api/versions").body)["versions"]
        assert seen["hasModel"] and [each["current"] for each in versions] == [False, True]
        assert set(versions[0]["metrics_by_class"]) == {"hat", "vest"} and list(
            versions[0]["metrics_by_node"]
        ) == ["a"]
        for path, sha256 in (("/model.safetensors", second), (f"/versions/{first}.safetensors", first)):
            assert hashlib.sha256(get(url, path).body).hexdigest() == sha256
        assert get(url, f"/versions/{'0' * 64}.safetensors").status == 404
