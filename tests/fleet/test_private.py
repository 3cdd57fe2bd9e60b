"""Private tensors go with their version: in its score, at a hold-back and at a rollback."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

import gossipfl
from gossipfl.cli.commands import cli
from gossipfl.store.versions import VersionStore
from testbed.processes import wait_until


def new_model():
    return {"body": np.zeros(2, np.float32), "head": np.zeros(2, np.float32)}


def join(model, **options):
    def evaluate(model):
        return {"accuracy": model["head"][0], "samples": 1000}

    return gossipfl.join(
        model, samples=10, epochs=1, private="head", evaluate=evaluate, watch=True, **options
    )


def train(node, model, body, head):
    while not node.done:
        model["body"][:], model["head"][:] = body, head
        node.step(10)


def values(model):
    return model["body"][0], model["head"][0]


def on_disk(folder):
    return values({**load_file(folder / "model.safetensors"), **load_file(folder / "private.safetensors")})


def roll_back(*arguments):
    done = CliRunner().invoke(cli, ["rollback", *map(str, arguments)])
    assert done.exit_code == 0, (done.output, done.exception)


def test_a_version_whose_private_head_is_worse_is_held_back_and_a_rollback_brings_each_head_back(fleet):
    model, folder = new_model(), Path("runs", fleet)
    with join(model, no_mdns=True) as node:
        train(node, model, 1, 0.75)
        assert node.next_round(data_id="mislabelled")
        train(node, model, 2, 0.25)
    assert json.loads((folder / "result.json").read_text())["held_back"]["version"] == 2
    assert values(model) == on_disk(folder) == (1, 0.75)

    roll_back(2, "--no-mdns")
    assert on_disk(folder) == (2, 0.25)
    model = new_model()
    with join(model, no_mdns=True, data_id="mislabelled"):
        assert values(model) == (2, 0.25)
    assert values(model) == on_disk(folder) == (2, 0.25)

    store = VersionStore(folder / "versions")
    store.remove(store.versions()[0].sha256)
    assert len(list(store.folder.glob("private-*"))) == 1


@pytest.mark.slow
def test_a_rollback_of_a_running_fleet_brings_back_each_devices_own_head(together, fleet):

    def run(head, **options):
        model = new_model()
        with ThreadPoolExecutor(1) as operator, join(model, **options) as node:
            train(node, model, 1, head)
            assert node.next_round(data_id=f"more {head}")
            train(node, model, 2, head + 0.125)
            wait_until(lambda: not node.next_round(timeout=0) or train(node, model, 2, head + 0.125), "rest")
            if head == 0.5:
                # Not in the trainer's thread, which has to load it.
                operator.submit(roll_back, 1, "--timeout", 1)
            wait_until(
                lambda: not node.next_round(timeout=0.05) and model["body"][0] <= 1, "the rollback", 30
            )
        return model["head"][0], on_disk(Path(options["project"], fleet))[1]

    assert together(lambda **node: run(0.5, **node), lambda **node: run(0.25, **node)) == [
        (0.5, 0.5),
        (0.25, 0.25),
    ]
