import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gossipfl.data.recipe import Column, Recipe, Scaling
from gossipfl.tasks.classify.models import build_model, full_model_name, to_input
from tests.tasks.helpers import refusal, save_model, write

COLUMNS = (Column("x"), Column("y"))
SCALING = Scaling((10.0, -1.0), (2.0, 4.0))
RECIPES = [
    *(Recipe("images", name, size, 3) for name in ("cnn", "lenet") for size in (8, 15, 27, 28, 224)),
    *(Recipe("images", name, 9, 1) for name in ("mlp", "linear")),
    *(Recipe("table", name, columns=COLUMNS) for name in ("mlp", "linear")),
]


@pytest.fixture(scope="module")
def documented():
    names = {}
    for code in re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/data.md").read_text("utf-8"), re.S
    ):
        assert "import gossipfl" not in code
        exec(code, names)
    return names


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: f"{recipe.model}-{recipe.imgsz}")
def test_a_model_trains_on_one_sample_and_the_documented_code_rebuilds_it(tmp_path, documented, recipe):
    model = build_model(recipe, 3, SCALING if recipe.kind == "table" else None)
    x = torch.rand(1, *recipe.input_shape)
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    rebuilt, classes, _ = documented["load"](str(save_model(tmp_path / "m", model, "abc", recipe)))
    assert classes == ["a", "b", "c"]
    assert torch.allclose(rebuilt(x), model(x), atol=1e-5)


def test_the_documented_cnn_is_the_built_in_one(documented):
    assert repr(documented["model"]) == repr(build_model(Recipe("images", "cnn", 28, 1), 10))


def test_scaling_travels_with_the_weights_and_fills_gaps_with_the_mean():
    recipe = Recipe("table", "mlp", columns=COLUMNS)
    newcomer = build_model(recipe, 2)
    newcomer.load_state_dict(build_model(recipe, 2, SCALING).state_dict())
    assert newcomer[0](torch.tensor([[14.0, float("nan")]])).tolist() == [[2, 0]]


def test_bytes_become_fractions_and_floats_stay():
    read_only = np.broadcast_to(np.array([0, 51, 255], np.uint8), (1, 3))
    assert to_input(read_only, "cpu")[0].tolist() == pytest.approx([0, 0.2, 1])
    assert to_input(np.array([300], np.float32), "cpu").tolist() == [300]


def test_an_unknown_name_gets_the_choices():
    full_model_name("lenet")
    assert "cnn, lenet, linear, mlp" in refusal(full_model_name, "cnnn")


def test_a_missing_or_broken_torchvision_is_explained(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)  # or one that an earlier test imported has that name too
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert "install torchvision" in refusal(full_model_name, "resnet18")
    monkeypatch.delitem(sys.modules, "torchvision")
    monkeypatch.syspath_prepend(write(tmp_path / "torchvision.py", "raise RuntimeError('no nms')").parent)
    assert "no nms" in refusal(full_model_name, "resnet18")


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "googlenet"])
def test_a_torchvision_model_gives_one_output_in_training(name):
    pytest.importorskip("torchvision")
    assert build_model(Recipe("images", name, 64, 3), 5)(torch.rand(1, 3, 64, 64)).shape == (1, 5)


def test_too_small_a_size_for_a_torchvision_model_is_refused():
    pytest.importorskip("torchvision")
    assert "--imgsz" in refusal(build_model, Recipe("images", "squeezenet1_1", 8, 3), 2)


def test_a_recipe_for_a_huge_model_is_refused_before_it_is_built():
    assert "12,288,010,000 values" in refusal(build_model, Recipe("images", "linear", 640, 3), 10_000)
    assert "limit is 10,000" in refusal(build_model, Recipe("images", "resnet18", 64, 3), 10**6)
