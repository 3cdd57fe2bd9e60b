"""`gossipfl export` for the built-in tasks. Each file is run here once more, beside torch."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gossipfl.data.recipe import Column, Recipe, Scaling
from gossipfl.errors import GossipError, UsageError
from gossipfl.store.model_file import ModelFile, dump_model
from gossipfl.tasks.classify.models import build_model
from tests.offline import command, outside
from tests.tasks.tensorrt import assert_suits_tensorrt

ATTEMPTS = outside()

from gossipfl.tasks.export import onnx_file  # noqa: E402

CLASSES = ("a", "b", "c")
RNG = np.random.default_rng(0)


def saved(recipe, scaling=None):
    torch.manual_seed(0)
    model = build_model(recipe, len(CLASSES), scaling).eval()
    tensors = {name: tensor.contiguous().numpy() for name, tensor in model.state_dict().items()}
    Path("model.safetensors").write_bytes(dump_model(ModelFile(tensors, CLASSES, recipe.to_json())))
    return model


def picture_task():
    os.mkdir("samples")
    pixels = RNG.integers(0, 256, (10, 16, 16, 3), np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(f"samples/{index}.png")
    return saved(Recipe("images", "cnn", 16, 3)), pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255


def table_task():
    """Its numbers are far too large for float16, and one is missing."""
    rows = RNG.normal(1e6, 1e3, (200, 200)).astype(np.float32)
    names = [f"x{index}" for index in range(200)]
    os.mkdir("samples")
    np.savetxt("samples/rows.csv", rows, "%.2f", ",", header=",".join(names), comments="")
    rows[0, 0] = np.nan
    return saved(
        Recipe("table", "mlp", columns=tuple(map(Column, names))), Scaling((1e6,) * 200, (1e3,) * 200)
    ), rows


@pytest.mark.parametrize("task", [picture_task, table_task])
@pytest.mark.parametrize(
    ("precision", "data", "slack", "bytes_each"),
    [
        ("float32", [], 1e-5, 4),
        ("float16", [], 0.01, 2),
        ("int8", [], 0.05, 1),
        ("int8", ["--data", "samples"], 0.05, 1),
    ],
)
def test_the_file_gives_torchs_output_for_any_batch(capsys, task, precision, data, slack, bytes_each):
    model, x = task()
    printed = command(capsys, "export", ".", "--precision", precision, "--output", "out/m.onnx", *data)
    assert ("on noise" in printed.out) == (not data)
    onnx_file.onnx.checker.check_model("out/m.onnx")
    if precision != "int8" or data:
        assert_suits_tensorrt(onnx_file.onnx, "out/m.onnx", int8=precision == "int8")
    session = onnx_file.onnxruntime.InferenceSession("out/m.onnx", providers=["CPUExecutionProvider"])
    expected = model(torch.from_numpy(x)).detach().numpy()
    assert session.run(None, {"input": x})[0] == pytest.approx(expected, abs=slack)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(CLASSES)
    size = sum(weights.numel() for weights in model.parameters())
    assert bytes_each * size < os.path.getsize("out/m.onnx") < bytes_each * size + 15_000


def test_a_model_with_attention_gets_the_later_opset_that_it_needs(capsys, monkeypatch):
    class Attending(torch.nn.MultiheadAttention):
        def forward(self, x):
            rows = x.flatten(1, 2)
            return super().forward(rows, rows.relu(), rows.tanh(), need_weights=False)[0].mean(1)

    picture_task()
    loaded = Attending(16, 2, batch_first=True), Recipe("images", "cnn", 16, 3), CLASSES
    monkeypatch.setattr("gossipfl.tasks.export.exportable.load_classifier", lambda _: loaded)
    command(capsys, "export", ".")
    assert onnx_file.onnx.load("model.onnx").opset_import[0].version == 14


def test_a_file_that_fails_the_check_is_not_written(capsys, monkeypatch):
    picture_task()
    run = onnx_file.onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnx_file.onnxruntime.InferenceSession, "run", lambda *given: [-run(*given)[0]])
    with pytest.raises(GossipError, match="differs from torch's"):
        command(capsys, "export", ".")
    monkeypatch.setattr(onnx_file.onnxruntime.InferenceSession, "run", None)
    with pytest.raises(GossipError, match="newer onnxruntime"):
        command(capsys, "export", ".")
    assert not Path("model.onnx").exists()


def test_the_output_may_be_a_folder_that_is_not_there_yet(capsys):
    picture_task()
    command(capsys, "export", ".", "--output", "new/")
    assert os.listdir("new") == ["model.onnx"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nowhere", "Cannot read the model nowhere"),
        ("own.safetensors", "your own loop"),
        (". --output model.safetensors", "end in .onnx"),
        (". --data nowhere", "nowhere does not exist"),
    ],
)
def test_bad_usage_names_its_cause(capsys, arguments, cause):
    picture_task()
    Path("own.safetensors").write_bytes(dump_model(ModelFile({"w": np.zeros(1, np.float32)})))
    with pytest.raises(UsageError, match=cause):
        command(capsys, "export", *arguments.split())


def test_nothing_above_tried_the_network():
    assert ATTEMPTS == []


@pytest.mark.parametrize("flags", [("--task", "regress", "--window", 4), ("--task", "anomaly"), ("task.py",)])
def test_sensor_models_and_a_task_files_model_give_what_torch_does(capsys, flags):
    np.savetxt("t.csv", np.random.default_rng(0).normal(size=(400, 3)), delimiter=",")
    Path("task.py").write_text(
        "import torch\nmodel = torch.nn.Linear(2, 1)\ntrain_data = torch.randn(9, 2), torch.randn(9)"
    )
    command(capsys, "run", "--data", "t.csv", "--epochs", 1, "--no-mdns", "--port", 0, *flags)
    assert (
        "Checked  with onnxruntime on"
        in command(capsys, "export", "--data", "t.csv", *flags[: flags == ("task.py",)]).out
    )
