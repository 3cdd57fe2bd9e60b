"""`gossipfl simulate`, `--private` and `--personalise`."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file

from testbed.processes import GOSSIPFL
from tests.cli.conftest import gossipfl, refusal


@pytest.mark.slow
def test_a_fleet_is_scored_beside_each_node_alone_and_pooled_data(digits):
    flags = ["--nodes", 2, "--split", "classes:5", "--model", "mlp", "--epochs", 60, "--max-bandwidth", 50]
    done = gossipfl("simulate", "--data", digits, *flags, "--json")
    scores = json.loads(done.stdout or pytest.fail(done.stderr))
    assert [0.4 < each["accuracy"] < 0.52 for each in scores["alone"]] == [True, True]
    assert scores["pooled"]["accuracy"] > 0.95 and scores["fleet"]["accuracy"] > 0.7
    assert (
        f"{scores['fleet']['accuracy']:.1%}" in ElementTree.parse("runs/simulation.svg").getroot().itertext()
    )


@pytest.mark.slow
def test_a_nodes_refusal_is_the_simulations():
    assert "absent does not exist" in refusal("simulate", "--nodes", 2, "--data", "absent")
    assert "--split takes" in refusal("simulate", "--data", "absent", "--split", "even")


@pytest.mark.slow
def test_devices_whose_labels_disagree_keep_a_personal_model_that_is_better_there(start, tmp_path):
    nodes = []
    for name, threshold in (("a", -0.8), ("b", 0.8)):
        x = np.random.default_rng(ord(name)).normal(size=(2000, 2))
        table = tmp_path / f"{name}.csv"
        table.write_text(
            "x,y,label\n" + "".join(f"{p},{q},{'on' if p > threshold else 'off'}\n" for p, q in x)
        )
        flags = ["--data", table, "--personalise", "--private", "1.bias", "--epochs", 5]
        nodes.append(start(name, *GOSSIPFL, "run", *flags, wait_for=2))
    for node in nodes:
        result = node.result()
        assert result["personal_metrics"]["macro_f1"] > max(result["metrics"]["macro_f1"], 0.95)
        assert "1.bias" not in load_file(node.state / "model.safetensors")
        assert "1.bias" in load_file(node.state / "personal.safetensors")
    Path("rows.csv").write_text("x,y\n0,0\n")
    assert "\toff\t" in gossipfl("predict", "rows.csv", "--model", node.state / "personal.safetensors").stdout
    assert gossipfl("predict", "rows.csv", "--model", node.state).returncode == 0
