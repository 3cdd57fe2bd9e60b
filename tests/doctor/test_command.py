"""`gossipfl doctor` itself, on hosts of a made-up network, in a Python whose torch is broken."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gossipfl.doctor.network import check_network
from gossipfl.doctor.scan import NetworkScan
from gossipfl.options.definitions import NodeOptions
from gossipfl.store.keys import new_key
from testbed.processes import GOSSIPFL
from tests.cli.conftest import gossipfl
from tests.device.boards import ORIN
from tests.doctor.test_software import shadow

NODE = """
import time, numpy, gossipfl
{}
with gossipfl.join({{"w": numpy.zeros(3)}}, samples=1):
    time.sleep(600)
"""
NEXT_VERSION = "from gossipfl.protocol import messages; messages.VERSION += 1"
A_DAY_AHEAD = "real = time.time; time.time = lambda: real() + 86400"


@pytest.fixture(autouse=True)
def broken_torch(monkeypatch, machine):
    machine(ORIN)
    shadow(monkeypatch, torch="raise ImportError('libcudnn.so.9: cannot open shared object file')")


def begin(host, *arguments, **variables):
    argv = [*GOSSIPFL, "doctor", "--json", *arguments]
    environment = {**os.environ, "GOSSIPFL_INTERFACE": "", **variables}
    return host.popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment)


def findings(process):
    found = {}
    for each in json.loads(process.communicate(timeout=120)[0])["findings"]:
        assert bool(each["fix"]) == (each["status"] != "ok")
        found[each["check"]] = found.get(each["check"], "") + "{status}: {detail} {fix}\n".format(**each)
    return found


def drop(host, rule):
    rules = (
        f"add table ip t; add chain ip t c {{ type filter hook input priority 0; }}; add rule ip t c {rule}"
    )
    assert host.popen(["nft", rules]).wait() == 0


def test_a_failure_shows_its_fix_and_exits_with_1_and_the_report_holds_no_key_and_no_data(fleet, monkeypatch):
    key = os.environ["GOSSIPFL_KEY"]
    monkeypatch.setenv("GOSSIPFL_DATA", "private-patients.csv")
    done = gossipfl("doctor", "--no-mdns", "--project", key, "--report", "report.json")
    assert done.returncode == 1 and done.stderr.endswith("gossipfl: 1 check failed.\n")
    assert "failure  torch      torch is installed but cannot be imported" in done.stdout
    assert "\n         fix        sudo apt-get install nvidia-jetpack\n" in done.stdout
    assert "run `make test-gpu` in a clone" in done.stderr
    text = Path("report.json").read_text()
    assert key[5:] not in text + done.stdout and "patients" not in text and not Path(key).exists()
    report = json.loads(text)
    assert (report["format"], report["ok"]) == (1, False) and "R36" in report["files"][
        "/etc/nv_tegra_release"
    ]


def test_a_busy_port_is_a_failure():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = NodeOptions(port=taken.getsockname()[1], interface=("lo",), no_mdns=True)
        (port,) = (each for each in check_network(options, NetworkScan()) if each.check == "port")
    assert port.status == "failure" and "in use" in port.detail and "GOSSIPFL_PORT=" in port.fix


@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
def test_each_fault_of_a_network_is_told_from_the_others(lan, start):
    ours, stranger, newer, healthy, walled, cut_off, unreached = (lan.add_host() for _ in range(7))
    nodes = [
        start("ours", sys.executable, "-c", NODE.format(A_DAY_AHEAD), host=ours, port=7470),
        start("stranger", sys.executable, "-c", NODE.format(""), host=stranger, key=new_key().text),
        start("newer", sys.executable, "-c", NODE.format(NEXT_VERSION), host=newer),
    ]
    drop(walled, "udp dport 5353 drop")
    drop(cut_off, f"ip saddr != {cut_off.address} udp dport 5353 drop")
    drop(ours, f"ip saddr {unreached.address} tcp dport 7470 drop")
    for node in nodes:
        node.await_event("node up")
    doctors = begin(healthy), begin(walled), begin(cut_off, "--peer", ours.address), begin(unreached)
    healthy, walled, cut_off, unreached = map(findings, doctors)

    assert healthy["multicast"].startswith("ok: It reaches") and "these answer: ours" in healthy["peers"]
    assert "holds another key" in healthy["peers"] and "export GOSSIPFL_KEY=" in healthy["peers"]
    assert "speaks protocol version 4 and this node version 3" in healthy["peers"]
    assert f"{shlex.quote(sys.executable)} -m pip install --upgrade" in healthy["peers"]
    assert "1,440 minutes behind the fleet" in healthy["clock"]
    assert walled["multicast"].startswith("failure: It is blocked on this machine")
    assert "the network drops multicast" in cut_off["multicast"] and ours.address in cut_off["multicast"]
    assert f"failure: The node at {ours.address}:7470 is heard but cannot be called" in unreached["peers"]
    assert not nodes[0].events("peer found")
