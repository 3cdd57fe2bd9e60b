"""Bad usage gets one clear line and exit code 2; light commands stay light."""

import json
import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gossipfl.options.definitions import NodeOptions, TaskOptions
from gossipfl.options.resolving import definitions, flag
from gossipfl.store.folder import StateFolder
from gossipfl.store.keys import parse_key
from tests.cli.conftest import gossipfl, refusal


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run", "--data PATH"),
        ("run --data nowhere", "nowhere"),
        ("run --data empty", "empty"),
        ("run --data DIGITS --epoch 3", "--epochs"),
        ("run --data DIGITS --epochs many", "--epochs must be a number"),
        ("run --data DIGITS --bits 3", "--bits must be one of 4, 8, 16, 32"),
        ("run --data DIGITS --key abc", "--key"),
        ("run --data DIGITS --key-file nowhere", "key file nowhere"),
        ("run --data DIGITS --name ../up", "--name must be"),
        ("run --data DIGITS --shard 4/4", "4/4"),
        ("run --data DIGITS --split iid", "--shard"),
        ("run --data DIGITS --interface nowhere0", "nowhere0"),
        ("run --data DIGITS --config nowhere.toml", "nowhere.toml"),
        ("run --data DIGITS --model nowhere.safetensors", "nowhere.safetensors"),
        ("run --data DIGITS --model nonesuch", "nonesuch"),
        ("run --data DIGITS --classes 0,1", '--classes lacks: "2"'),
        ("run --data DIGITS --device tpu", "--device must be"),
        ("run --data nowhere.yaml", "nowhere.yaml"),
        ("run --data DIGITS --yolo mosaic=0", "--yolo is for detection"),
        ("run --data data.yaml --classes a,b", "--classes is not for detection"),
        ("run nowhere.py", "nowhere.py"),
        ("run empty", "--data empty"),
        ("predict x.png", "runs/default"),
        ("status", "no fleet key"),
        ("fit", "fit"),
    ],
)
def test_bad_usage_gets_one_line_that_names_the_cause(digits, arguments, cause):
    Path("empty").mkdir()
    assert cause in refusal(*arguments.replace("DIGITS", str(digits)).split())
    assert not Path("runs").exists()


def test_a_locked_state_folder_is_refused(digits):
    folder = StateFolder(Path("runs/default"))
    assert "runs/default is locked by a running node" in refusal("run", "--data", digits)
    folder.close()


def test_a_busy_port_is_refused_if_it_was_asked_for(digits, fleet):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = gossipfl("run", "--data", digits, "--port", taken.getsockname()[1])
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "it is in use" in done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_an_error_and_never_a_fall_back(digits):
    assert "--device cuda cannot be used: torch" in refusal("run", "--data", digits, "--device", "cuda")


def test_key_prints_one_lasting_private_key_and_nothing_else():
    first, second = gossipfl("key"), gossipfl("key")
    assert first.stdout == second.stdout == parse_key(first.stdout, "the output").text + "\n"
    assert first.stderr == ""
    assert stat.S_IMODE((Path(os.environ["XDG_CONFIG_HOME"]) / "gossipfl/key").stat().st_mode) == 0o600
    other = gossipfl("key", "--key-file", "other.key").stdout
    assert other != first.stdout and other == Path("other.key").read_text()


def test_status_with_no_fleet_fails_with_advice_and_imports_no_torch(fleet):
    command = [sys.executable, "-X", "importtime", "-m", "gossipfl", "status", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and json.loads(done.stdout)["nodes"] == []
    assert "--peer HOST" in done.stderr and "aiohttp" in done.stderr and " torch\n" not in done.stderr


def test_every_option_but_the_key_is_a_flag():
    shown = gossipfl("run", "--help").stdout.split()
    names = [*definitions(NodeOptions), *definitions(TaskOptions)]
    assert [name for name in names if flag(name) not in shown] == ["key"]
