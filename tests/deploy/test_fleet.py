"""The unit, the Compose file and the DaemonSet, each run with its own command, variables, user and mounts."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from gossipfl.net import tls
from gossipfl.store.keys import new_key, read_key
from testbed.processes import wait_until
from tests.deploy import launchers
from tests.deploy.machine import DEPLOY, NO_DOWNLOADS, Launch, Machine, run, tool

pytestmark = [pytest.mark.extras, pytest.mark.slow]
OPTIONS = {"GOSSIPFL_WAIT_FOR": "3", "GOSSIPFL_EPOCHS": "2", "GOSSIPFL_MODEL": "linear"}
GET = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"

TRAINER = """
import sys, numpy, gossipfl_client
model = {"w": numpy.zeros(3)}
with gossipfl_client.join(model, samples=10, epochs=1) as node:
    model["w"] += 7
    node.step(10)
    node.record(loss=0.5)
    print("stepped", flush=True)
    sys.stdin.read()
"""


def set_options(file, options):
    with file.open("a") as stream:
        stream.writelines(f"{name}={value}\n" for name, value in options.items())


def jetson_root(folder, data):
    shutil.copytree(data, folder / "srv/gossipfl", copy_function=shutil.copyfile)
    (folder / "srv/gossipfl").chmod(0o755)
    (folder / "var/lib/nvpmodel").mkdir(parents=True)
    (folder / "etc").mkdir()
    (folder / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (folder / "etc/nv_tegra_release").write_text("# R36 (release), REVISION: 4.7\n")
    (folder / "etc/nvpmodel.conf").write_text("< POWER_MODEL ID=2 NAME=MAXN_SUPER >\n")
    return folder


def terminate(node, host):
    """Signals the program itself, which is bubblewrap's child."""
    for pid in host.pids():
        if f"PPid:\t{node.process.pid}\n" in Path(f"/proc/{pid}/status").read_text():
            os.kill(pid, signal.SIGTERM)
    return node.exit_code()


def await_text(node, text):
    wait_until(lambda: text in node.log or node.process.poll() is not None, lambda: f"{text}:\n{node.log}")
    assert text in node.log


@pytest.fixture
def key(tmp_path):
    (tmp_path / "key").write_text(new_key().text + "\n")
    return tmp_path / "key"


@pytest.fixture
def board(lan, tmp_path, key, digits):
    """A machine after `install.sh --service` from a clone."""
    machine = Machine(tmp_path / "board")
    launchers.copy_context(machine / "clone")
    shutil.copytree(DEPLOY, machine / "clone/deploy", dirs_exist_ok=True)
    shutil.copy(key, machine / "key")
    tool("systemctl")
    machine.run(Launch(["/clone/deploy/install.sh", "--service", "--key-file", "/key"], NO_DOWNLOADS))
    shutil.copytree(digits, machine / "srv/gossipfl", dirs_exist_ok=True)
    (machine / "srv/gossipfl").chmod(0o755)
    return machine


def test_a_unit_a_container_and_a_pod_meet_through_the_headless_service_and_end_on_one_model(
    lan, start, board, key, digits, tmp_path
):
    unit = "/etc/systemd/system/gossipfl.service"
    assert board.run(Launch([tool("systemd-analyze"), "verify", unit])) == ""
    assert os.readlink(board / "etc/systemd/system/multi-user.target.wants/gossipfl.service") == unit
    assert "denied" in board.run(Launch(["cat", "/etc/gossipfl/key"], user="65534:65534"), code=1)
    set_options(board / "etc/gossipfl/gossipfl.env", OPTIONS)
    service = launchers.unit_launch(board, tmp_path / "private")
    assert not service.user.startswith("0:") and "44" in service.groups

    engine = Machine(tmp_path / "image")
    (engine / "etc/resolv.conf").unlink(missing_ok=True)  # so the name server is this host, where none runs
    (engine / "etc/host.conf").write_text("multi on\n")
    image = launchers.build_image(engine)

    checkout = Path(shutil.copytree(DEPLOY, tmp_path / "deploy"))
    shutil.copy(key, checkout / "key")
    set_options(checkout / "gossipfl.env", OPTIONS)
    project = launchers.compose_project(checkout / "compose.yaml")
    docker = jetson_root(tmp_path / "docker", digits)
    container = launchers.compose_launch(project, "cpu", engine, *image, docker)
    on_gpu = launchers.compose_launch(project, "jetpack6", engine, *image, docker)
    assert "--device cuda cannot be used" in engine.run(on_gpu, code=2)

    objects, kubelet = launchers.manifests(), jetson_root(tmp_path / "orin-1", digits)
    objects["ConfigMap"]["data"].update(OPTIONS, GOSSIPFL_DEVICE="cpu")
    (kubelet / "etc/gossipfl").mkdir()
    (kubelet / "etc/gossipfl/key").write_text(tls.invite(read_key(key), "orin-1").text)
    (kubelet / "etc/gossipfl/key").chmod(0o600)
    *first, pod = launchers.pod_launches(objects, *image, kubelet, {})
    for launch in first:
        engine.run(launch)

    assert [each.variables["GOSSIPFL_WATCH"] for each in (service, container, pod)] == ["true"] * 3

    hosts = [lan.add_host() for _ in range(3)]
    for host in hosts:
        run("bridge", "-n", lan.switch.namespace, "link", "set", "dev", host.port, "mcast_flood", "off")
    commands = {
        "unit": board.command(service),
        "compose": engine.command(container),
        "pod": engine.command(pod),
    }
    nodes = [start(name, *command, host=host) for (name, command), host in zip(commands.items(), hosts)]
    for node in nodes:
        await_text(node, "node up")
    nodes[2].await_event("peer not reached yet")
    assert not any("peer found" in node.log for node in nodes)
    with (kubelet / "etc/hosts").open("a") as file:
        file.writelines(f"{host.address} {objects['Service']['metadata']['name']}\n" for host in hosts)

    for node in nodes:
        await_text(node, "staying")
    states = (board / "var/lib/gossipfl", container.mounts["/state"][0], kubelet / "var/lib/gossipfl-pod")
    results = [json.loads((state / "runs/default/result.json").read_text()) for state in states]
    assert len({result["model_sha256"] for result in results}) == 1
    assert "orin-1" in results[0]["agreed_with"]

    (spec,) = objects["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    for probe in (spec[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")):
        assert (
            hosts[2].popen([sys.executable, "-c", GET, "http://{host}:{port}{path}".format(**probe)]).wait()
            == 0
        )
    status = hosts[2].popen(
        engine.command(replace(pod, argv=[pod.argv[0], "status"])), stdout=subprocess.PIPE
    )
    assert b"orin-1" in status.communicate()[0]
    check = engine.command(replace(container, argv=project["services"]["cpu"]["healthcheck"]["test"][1:]))
    assert hosts[1].popen(check).wait() == 0
    assert [terminate(node, host) for node, host in zip(nodes, hosts)] == [0, 0, 0]
    assert hosts[1].popen(check, stderr=subprocess.DEVNULL).wait() == 1
    assert not any(
        "Traceback" in node.log or key.read_text()[:-1] in node.log + node.output for node in nodes
    )

    check_the_unit_as_a_sidecar(board, start, hosts[0], tmp_path / "again")


def check_the_unit_as_a_sidecar(board, start, host, folder):
    """Its trainer has no network and no key, and outlasts a restart of the unit."""
    options = {"COMMAND": "sidecar", "GOSSIPFL_NAME": "side", "GOSSIPFL_WAIT_FOR": "1"}
    set_options(board / "etc/gossipfl/gossipfl.env", options)
    unit = board.command(launchers.unit_launch(board, folder))
    board.run(Launch(["/usr/local/bin/gossipfl", "sidecar", "--write-client", "/work"]))
    script = Launch(
        ["python3", "-c", TRAINER], {"GOSSIPFL_SOCKET": "/run/gossipfl/gossipfl.sock"}, folder="/work"
    )

    first = start("sidecar", *unit, host=host)
    await_text(first, "waiting for a trainer")
    assert "it is another user's" in board.run(replace(script, user="65534:65534", capabilities=()), code=1)
    command = list(map(str, ["unshare", "--net", *board.command(script)]))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout.readline() == b"stepped\n"
        assert terminate(first, host) == 1
        second = start("sidecar", *unit, host=host)
    assert trainer.returncode == 0
    await_text(second, "staying")
    state = board / "var/lib/gossipfl/runs/side"
    assert load_file(state / "model.safetensors")["w"].tolist() == [7] * 3
    assert json.loads((state / "result.json").read_text())["samples_trained"] == 10
    assert ",0.5," in (state / "metrics.csv").read_text()
    assert terminate(second, host) == 0 and "Traceback" not in first.log + second.log
