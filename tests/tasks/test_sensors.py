"""Windows, regression and anomalies, from a table to `predict`; and `predict` for a task file."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gossipfl.data.detect import open_source
from gossipfl.data.holdout import HoldOut
from gossipfl.data.notes import Notes
from gossipfl.data.reading import Reading
from gossipfl.data.summary import agree
from gossipfl.data.unlabelled import read_batches
from gossipfl.errors import UsageError
from gossipfl.protocol.scores import DeviceScore, Figures, pooled
from gossipfl.tasks.classify.objectives import _histogram
from tests.offline import command
from tests.tasks.helpers import refusal
from tests.tasks.test_true_scores import table


@pytest.fixture
def run(capsys, fleet):
    def run_and_read(*flags):
        summary = command(capsys, "run", "--no-mdns", *flags).out
        return summary, json.loads(Path("runs", fleet, "result.json").read_text())

    return run_and_read


@pytest.fixture
def predict(capsys):
    return lambda *flags: json.loads(command(capsys, "predict", "--json", *flags).out)["predictions"]


@pytest.mark.parametrize("files", [1, 3, 8])
def test_a_window_stays_within_its_file_and_its_side(tmp_path, files):
    for file in range(files):
        table(tmp_path / f"{file}.csv", "x,label", [(1000 * file + row, row // 7 % 2) for row in range(400)])
    source = open_source(tmp_path)
    recipe, _ = agree([source.summary()], model=None, imgsz=None, window=5)
    source.divide(HoldOut(), recipe)
    data = source.load(recipe, source.classes)
    train, val = data.train_x[:][..., 0], data.val_x[:][..., 0]
    assert len(train) + len(val) == 400 * files and len(val) >= 40 and not np.isin(val, train).any()
    assert set(np.diff(np.concatenate([train, val])).ravel()) == {0, 1}


def windowed(path, task):
    source = open_source(path, reading=Reading(task=task))
    recipe, _ = agree([source.summary()], model=None, imgsz=None, window=4)
    source.divide(HoldOut(), recipe)
    return recipe, source.load(recipe, source.classes)


@pytest.mark.parametrize("task", ["classify", "regress"])
@pytest.mark.parametrize("every", [2, 10])
def test_rows_with_no_label_fill_the_windows_as_they_do_in_predict(tmp_path, task, every):
    rows = [(row, row // every % 3 if row % every == 1 else "") for row in range(1000)]
    recipe, data = windowed(table(tmp_path / "t.csv", "x,label", rows), task)
    train, val = data.train_x[:][..., 0].astype(int), data.val_x[:][..., 0].astype(int)
    assert len(train) + len(val) == 1000 // every and len(val) and not np.isin(val, train).any()
    assert np.array_equal(data.train_y, train[:, -1] // every % 3)
    ((_, predicted),) = read_batches([tmp_path / "t.csv"], recipe, Notes())
    # Only a window just after a held-out block may be cut short.
    whole = ~np.isin(train[:, -1] - 2, val)
    assert np.array_equal(train[whole], predicted[train[whole, -1], :, 0])


def test_only_a_whole_window_gets_a_verdict(tmp_path):
    recipe, _ = windowed(table(tmp_path / "t.csv", "x", [(row,) for row in range(400)]), "anomaly")
    notes, path = Notes(), table(tmp_path / "new.csv", "x", [(row,) for row in range(5)])
    ((places, x),) = read_batches([path], recipe, notes)
    assert places == [f"{path}:5", f"{path}:6"] and x[..., 0].tolist() == [[0, 1, 2, 3], [1, 2, 3, 4]]
    assert "before row 4" in notes.lines()[0]
    short = table(tmp_path / "short.csv", "x", [(1,), (2,), (3,)])
    assert "at least 4 consecutive rows" in refusal(list, read_batches([short], recipe, notes))


def test_a_window_sees_what_no_single_row_shows(run, predict):
    rng, labels = np.random.default_rng(0), np.arange(3000) // 150 % 2
    values = np.where(labels, rng.choice([-1, 1], 3000), np.arange(3000) // 50 % 2 * 2 - 1) + rng.normal(
        0, 0.1, 3000
    )
    table(Path("t.csv"), "x,label", zip(values, labels))
    summary, result = run("--data", "t.csv", "--window", 8, "--epochs", 5)
    assert result["metrics"]["accuracy"] > 0.85 and "always guessing the commonest class" in summary
    assert np.mean([int(row["label"]) for row in predict("t.csv")] == labels) > 0.85


def test_a_regression_is_scored_in_the_targets_units_beside_the_mean(run, predict, capsys):
    x = np.random.default_rng(0).normal(size=(1000, 2))
    table(Path("t.csv"), "a,b,watts", np.column_stack([x, 5000 + 300 * x[:, 0] - 100 * x[:, 1]]))
    with pytest.raises(UsageError, match="--task regress"):
        run("--data", "t.csv")
    summary, result = run("--data", "t.csv", "--task", "regress")
    assert result["metrics"]["mae"] < 20 and 200 < result["baseline_metrics"]["mae"] < 300
    assert "always guessing the mean" in summary and "no better" not in summary
    assert predict(table(Path("new.csv"), "a,b", [(1, 1)]))[0]["value"] == pytest.approx(5200, abs=40)
    assert json.loads(command(capsys, "evaluate", "--data", "t.csv", "--json").out)["metrics"]["mae"] < 20


@pytest.mark.parametrize("window", [1, 4])
def test_an_anomaly_is_what_the_usual_rows_do_not_explain(run, predict, fleet, window):
    rng = np.random.default_rng(0)
    load = np.sin(np.arange(4000) / 30)
    table(Path("t.csv"), "a,b,c", np.outer(load, [1, 2, -1]) + rng.normal(0, 0.02, (4000, 3)))
    _, result = run("--data", "t.csv", "--task", "anomaly", "--window", window, "--epochs", 5)
    assert np.mean([row["label"] == "anomaly" for row in predict("t.csv")]) < 0.1
    odd = table(Path("odd.csv"), "a,b,c", [(0.9, -1.8, 0.9)] * 5)
    assert {row["label"] for row in predict(odd)} == {"anomaly"}
    Path("runs", fleet, "model.safetensors").rename("copy.safetensors")
    with pytest.raises(UsageError, match="--threshold"):
        predict(odd, "--model", "copy.safetensors")
    assert predict(odd, "--model", "copy.safetensors", "--threshold", result["fleet_metrics"]["threshold"])


@given(st.lists(st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=200), min_size=1, max_size=4))
def test_the_threshold_is_that_of_all_devices_errors_together(devices):
    scores = [DeviceScore("n", Figures(errors=_histogram(np.array(errors)))) for errors in devices]
    everything = np.sort(np.concatenate(devices))
    exact = everything[int(np.ceil(0.99 * len(everything))) - 1]
    assert exact * 0.999 <= pooled(scores).metrics["threshold"] <= exact * 1.045


def test_a_task_files_model_predicts_given_the_file(run, predict):
    Path("task.py").write_text(
        "import torch\nx = torch.randn(500, 2)\nmodel = torch.nn.Linear(2, 2)\n"
        "train_data, classes = (x, (x[:, 0] > 0).long()), ['left', 'right']\nprint('noise')"
    )
    run("task.py")
    rows = table(Path("rows.csv"), "x,y", [(-2, 0), (2, 0)])
    assert [row["label"] for row in predict("task.py", rows)] == ["left", "right"]
    with pytest.raises(UsageError, match="Name the task file"):
        predict(rows)
