"""`gossipfl simulate`, `--private` and `--personalise`."""

import io
import json
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file

from gossipfl.cli.simulation_view import show_simulation
from gossipfl.errors import UsageError
from gossipfl.observe.logs import make_log
from gossipfl.options.definitions import NodeOptions, TaskOptions
from gossipfl.options.resolving import resolve
from gossipfl.simulation.node import _Reporter
from gossipfl.simulation.processes import Plan, Processes
from gossipfl.tasks.callbacks import RunCallbacks
from gossipfl.tasks.run import run
from testbed.processes import GOSSIPFL
from tests.cli.conftest import gossipfl, refusal
from tests.tasks.helpers import picture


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
    for name, column, threshold in (("a", 0, -0.8), ("b", 1, 0.8)):
        x = np.random.default_rng(ord(name)).normal(size=(2000, 2))
        table = tmp_path / f"{name}.csv"
        table.write_text(
            "x,y,label\n"
            + "".join(f"{row[0]},{row[1]},{'on' if row[column] > threshold else 'off'}\n" for row in x)
        )
        flags = ["--data", table, "--personalise", "--private", "5.bias", "--epochs", 5]
        nodes.append(start(name, *GOSSIPFL, "run", *flags, wait_for=2))
    for node in nodes:
        result = node.result()
        assert result["personal_metrics"]["macro_f1"] > max(result["metrics"]["macro_f1"], 0.95)
        assert "5.bias" not in load_file(node.state / "model.safetensors")
        assert "5.bias" in load_file(node.state / "personal.safetensors")
    Path("rows.csv").write_text("x,y\n0,0\n")
    assert "\toff\t" in gossipfl("predict", "rows.csv", "--model", node.state / "personal.safetensors").stdout
    assert gossipfl("predict", "rows.csv", "--model", node.state).returncode == 0


def run_here(task_file=None, callbacks=None, log=None, **options):
    node = resolve(NodeOptions, {"no_mdns": True})
    task = resolve(TaskOptions, {"epochs": 1, "device": "cpu", **options})
    run(task_file, node, task, log or make_log("info", "text"), callbacks or RunCallbacks())
    return node.project / node.name


def leaking_images():
    """The validation images are the training images."""
    for side in ("train", "val"):
        for colour in range(0, 240, 20):
            picture(Path("images", side, "dark" if colour < 120 else "light", f"{colour}.png"), colour)
    return {"data": "images", "model": "mlp"}


def test_scores_of_training_samples_are_not_called_held_out_and_warnings_are_shown(fleet, capsys):
    pipe = io.BytesIO()
    reporter = _Reporter(pipe, Plan({}, {}))
    run_here(None, reporter, reporter.passing_on_warnings(make_log("info", "text")), **leaking_images())
    capsys.readouterr()

    def replay(self, name, plan):
        process = self._running[name] = mock.Mock()
        for line in pipe.getvalue().splitlines():
            self._lines.put((name, process, line))

    with mock.patch.multiple(Processes, start=replay, kill=lambda self, name: self._running.pop(name)):
        show_simulation(2, TaskOptions(), None, Path("plot.svg"), as_json=False)
    out, err = capsys.readouterr()
    assert "same training samples" in out and "Training accuracy" in Path("plot.svg").read_text()
    assert "trained on, so they flatter" in err and "gossipfl: data: " in err


def test_no_personal_model_is_made_where_only_training_samples_could_score_it(fleet, capsys):
    folder = run_here(personalise=True, **leaking_images())
    assert "not made" in capsys.readouterr().err and not (folder / "personal.safetensors").exists()


def test_a_task_file_may_name_private_tensors_and_may_not_misspell_share(fleet):
    path = Path("task.py")
    text = (
        "import torch\nmodel = torch.nn.Linear(4, 2)\ntrain_data = torch.ones(8, 4), torch.ones(8).long()\n"
    )
    path.write_text(text + "share = 'trainabel'")
    with pytest.raises(UsageError, match=r'`share` in task\.py must be "all" or "trainable"'):
        run_here(path)
    path.write_text(text + "private, share = ['bias'], '/mnt/share'")
    folder = run_here(path)
    assert [list(load_file(folder / f"{name}.safetensors")) for name in ("model", "private")] == [
        ["weight"],
        ["bias"],
    ]
