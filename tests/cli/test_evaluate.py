"""`gossipfl evaluate`, on a model that calls a row "low" if x is below 0, and else "high"."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from gossipfl.data.detect import open_source
from gossipfl.data.holdout import HOLD_OUT_FILE, HoldOut
from gossipfl.data.images.idx import write_idx
from gossipfl.data.recipe import Column, Recipe
from gossipfl.tasks.classify.models import build_model
from tests.cli.inline import command, refused
from tests.tasks.helpers import picture, save_model, write

RECIPE = Recipe("table", "linear", 0, 0, (Column("x"),), "kind", ("time", "kind", "x"))


@pytest.fixture(autouse=True)
def model():
    model = build_model(RECIPE, 2)
    model[1].load_state_dict({"weight": torch.tensor([[-1.0], [1.0]]), "bias": torch.zeros(2)})
    return save_model(Path("runs/default/model.safetensors"), model, ("low", "high"), RECIPE)


def rows(name, *pairs):
    return write(
        Path(name), "time,kind,x\n" + "".join(f"t{i}z,{kind},{x}\n" for i, (kind, x) in enumerate(pairs))
    )


def report(*arguments):
    done = command("evaluate", *arguments, "--json", "--device", "cpu")
    assert done.code == 0, done.err
    return json.loads(done.out)


def test_a_test_file_is_scored_whole_by_class_name_and_a_class_that_the_model_lacks_is_wrong(model):
    test = rows("test.csv", *[("HIGH", 1)] * 300, ("high", -1), ("low", -2), ("mid", 1), ("mid", 2))
    found = report(model, "--data", test)
    assert found["labels"] == list(found["classes"]) == ["low", "high", "mid"]
    assert found["confusion_matrix"] == [[1, 0, 0], [1, 300, 0], [0, 2, 0]]
    assert found["classes"]["low"] == {
        "samples": 1,
        "precision": 0.5,
        "recall": 1,
        "f1": pytest.approx(2 / 3),
    }
    assert found["metrics"]["accuracy"] == 301 / 304 and "val_loss" not in found["metrics"]
    done = command("evaluate", "--data", test)
    assert "accuracy 99.0%" in done.out and '"mid"' in done.err
    assert ["1", "high", "1", "300", "0"] in [line.split() for line in done.out.splitlines()]


def test_of_a_set_with_a_validation_part_only_that_is_scored():
    rows("set/train.csv", ("low", -1), ("high", 1))
    rows("set/val.csv", ("low", 1))
    found = report("--data", "set")
    assert found["confusion_matrix"] == [[0, 1], [0, 0]] and "val.csv" in found["used"]


def test_samples_that_the_run_trained_on_are_left_out_or_else_declared(model):
    data = rows("all.csv", *[("low" if x < 0 else "high", x) for x in range(-100, 100)])
    assert "flatter" in report("--data", data)["used"]
    sides = open_source(data, label="kind", ignore=["time"]).divide(HoldOut(), RECIPE)
    sides.write(model.with_name(HOLD_OUT_FILE))
    assert report("--data", data)["samples"] == sides.held.sum() < 40
    trained = rows("part.csv", *[("low", x) for x in np.arange(-100, 100)[~sides.held][:5]])
    found = report("--data", trained)
    assert found["samples"] == 5 and "flatter" in found["used"]


def test_a_folder_of_one_class_and_an_idx_test_set_alone_are_scored():
    recipe = Recipe("images", "linear", 8, 1)
    save_model(Path("images.safetensors"), build_model(recipe, 2), "01", recipe)
    picture(Path("folder/1/a.png"))
    done = command("evaluate", "images.safetensors", "--data", "folder")
    assert (done.code, done.err) == (0, "")
    write_idx(Path("t10k-images-idx3-ubyte"), np.zeros((3, 8, 8)))
    write_idx(Path("t10k-labels-idx1-ubyte"), np.array([0, 1, 1]))
    found = report("images.safetensors", "--data", "t10k-images-idx3-ubyte")
    assert [sum(row) for row in found["confusion_matrix"]] == [1, 2]


@pytest.mark.parametrize("trained_on", ["set/train", "elsewhere"])
def test_validation_images_that_were_trained_on_are_left_out(model, trained_on):
    recipe = Recipe("images", "linear", 8, 1)
    save_model(model, build_model(recipe, 2), "01", recipe)
    for shade in range(4):
        picture(Path(f"{trained_on}/{shade % 2}/{shade}.png"), shade)
        picture(Path(f"set/train/{shade % 2}/other{shade}.png"), 100 + shade)
    for shade in range(6):
        picture(Path(f"set/val/{shade % 2}/{shade}.png"), shade)
    if trained_on == "elsewhere":
        keys = open_source(Path(trained_on)).divide(HoldOut()).keys
        HoldOut(keys, np.zeros(4, bool)).write(model.with_name(HOLD_OUT_FILE))
    found = report("--data", "set")
    assert found["samples"] == 2 and "less 4 training samples" in found["used"]
    for shade in (4, 5):
        Path(f"set/val/{shade % 2}/{shade}.png").unlink()
    assert "flatters" in report("--data", "set")["used"]


def test_data_that_does_not_fit_is_refused():
    picture(Path("folder/low/a.png"))
    assert "--data" in refused("evaluate")
    assert "none of them" in refused("evaluate", "--data", rows("t.csv", ("cat", 1)))
    assert "takes a table" in refused("evaluate", "--data", "folder")
    assert '"x"' in refused("evaluate", "--data", write(Path("t.csv"), "kind,z\nlow,1\n"))
