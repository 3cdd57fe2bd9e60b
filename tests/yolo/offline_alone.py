"""`gossipfl run` for detection, with one node."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.numpy import load_file

from gossipfl.errors import UsageError
from gossipfl.store.model_file import ModelFile, dump_model
from gossipfl.weights.layout import Layout
from gossipfl.weights.mixing import Pull
from gossipfl.weights.packing import Packing
from tests.offline import command, outside
from tests.yolo.shapes import SMALL_MODEL, write_set

ATTEMPTS = outside()

from gossipfl.tasks.yolo.average import AveragedAdapter  # noqa: E402
from gossipfl.tasks.yolo.detectors import Detector, open_detector  # noqa: E402
from gossipfl.tasks.yolo.library import ultralytics  # noqa: E402
from gossipfl.tasks.yolo.loop import DetectionLoop, _pieces  # noqa: E402
from gossipfl.tasks.yolo.trainer import FleetTrainer  # noqa: E402

STATE = Path("runs/default")


def small_model():
    return ultralytics.nn.tasks.DetectionModel(yaml.safe_load(SMALL_MODEL), verbose=False)


@pytest.fixture
def run(capsys, tmp_path):
    data = write_set(tmp_path / "set", count=8)
    Path("small.yaml").write_text(SMALL_MODEL)
    usual = ["--data", data, "--model", "small.yaml", "--imgsz", 64, "--epochs", 2, "--batch", 4, "--no-mdns"]
    return lambda *more: command(capsys, "run", *usual, "--port", 0, *more)


def test_an_80_class_checkpoint_gets_a_new_head_and_its_frozen_layers_stay_as_they_are(run):
    given = small_model()
    Path("given.pt").write_bytes(Detector(given, 64).checkpoint())
    listing = sorted(Path("set").rglob("*"))
    printed = run("--model", "given.pt", "--yolo", "freeze=[0, 1]", "--yolo", "nbs=4", "--epochs", 3)
    assert "evaluated" in printed.err  # and it trained on afterwards
    trained = load_file(STATE / "model.safetensors")
    for layer, frozen in [(0, True), (1, True), (2, False)]:
        name = f"model.{layer}.conv.weight"
        assert np.array_equal(trained[name], given.state_dict()[name].numpy()) == frozen
    assert open_detector(STATE).model(torch.zeros(1, 3, 64, 64))[0].shape[1] == 4 + 3
    assert sorted(Path("set").rglob("*")) == listing
    assert "mAP50-95" in (STATE / "metrics.csv").read_text()


def test_a_finished_run_trains_no_more_until_asked_and_loses_no_earlier_model(run):
    (STATE / "weights").mkdir(parents=True)
    (STATE / "weights/best.pt").write_text("from yolo train")
    run()
    assert (STATE / "weights/best-before-1.pt").read_text() == "from yolo train"
    result = (STATE / "result.json").read_text()
    (STATE / "weights/best.pt").unlink()
    assert "already finished" in run().err
    assert (STATE / "result.json").read_text() == result and (STATE / "weights/best.pt").exists()
    run("--epochs", 3)
    assert json.loads((STATE / "result.json").read_text())["fleet_samples_trained"] == 3 * 8
    run("--fresh", "--model", STATE)
    assert {"best.pt", "model.safetensors"} <= set(os.listdir(STATE / "previous/1"))


def test_runs_with_one_seed_start_alike_and_are_shown_different_batches(run, monkeypatch):
    seen, train = [], DetectionLoop.train

    def watched(loop, source):
        weights = next(loop._trainer.model.parameters()).detach().clone()
        seen.append((weights, [name for _ in range(6) for name in next(source)["im_file"]]))
        return train(loop, source)

    monkeypatch.setattr(DetectionLoop, "train", watched)
    for name in ("one", "two"):
        run("--name", name, "--epochs", 1)
    assert torch.equal(seen[0][0], seen[1][0]) and seen[0][1] != seen[1][1]


def test_mosaic_ends_for_the_last_epochs_and_workers_follow(run, monkeypatch):
    """Only a mosaic has more than one box in an image. On a CPU, Ultralytics would use no workers."""
    boxes, prepare, make_loader = [], FleetTrainer.preprocess_batch, FleetTrainer.get_dataloader

    def counting(trainer, batch):
        boxes.append(int(batch["batch_idx"].long().bincount(minlength=1).max()))
        return prepare(trainer, batch)

    def with_a_worker(trainer, path, batch_size, rank, mode):
        trainer.args.workers = int(mode == "train")
        return make_loader(trainer, path, batch_size, rank, mode)

    monkeypatch.setattr(FleetTrainer, "preprocess_batch", counting)
    monkeypatch.setattr(FleetTrainer, "get_dataloader", with_a_worker)
    run("--epochs", 8, "--yolo", "close_mosaic=3,val=false")
    assert len(boxes) == 16 and max(boxes[:10]) > 1 and max(boxes[10:]) == 1


def test_a_merge_survives_a_step_at_rate_0_and_a_replaced_model_replaces_the_average():
    model = small_model()
    optimizer, ema = torch.optim.SGD(model.parameters(), 0), ultralytics.utils.torch_utils.ModelEMA(model)
    adapter = AveragedAdapter(model, optimizer, ema)
    before, packing, name = adapter.tensors(), Packing(Layout(adapter.specs)), "model.0.conv.weight"
    adapter.apply(packing, Pull(packing.zeros() + 1, 0.5))
    optimizer.step()
    adapter.take_average()
    for holder in (model, ema.ema):
        assert holder.state_dict()[name].numpy() == pytest.approx(before[name] + 1, abs=1e-3)

    ema.updates = 10**5
    ema.ema.state_dict()[name].fill_(np.nan)
    model(torch.full((2, 3, 64, 64), np.nan))
    next(model.parameters()).grad = torch.full(before[name].shape, np.nan)
    adapter.load(before)
    optimizer.step()
    adapter.take_average()
    for key, array in adapter.tensors().items():
        np.testing.assert_allclose(array, before[key], rtol=1e-5, atol=1e-8, err_msg=key)


def test_each_piece_of_a_batch_keeps_the_boxes_of_its_images():
    owners = torch.tensor([0.0, 0, 2, 3, 4, 4])
    batch = {"img": torch.arange(5.0), "batch_idx": owners, "cls": owners[:, None], "bboxes": owners[:, None]}
    pieces = list(_pieces(batch, 3))
    assert [piece["img"].tolist() for piece in pieces] == [[0, 1], [2, 3, 4]]
    assert torch.equal(torch.cat([piece["img"][piece["batch_idx"].long()] for piece in pieces]), owners)
    assert torch.equal(torch.cat([piece["cls"][:, 0] for piece in pieces]), owners)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model yolov8s.pt", "copy it here.*--model yolov8s.yaml"),
        ("--model nowhere/own.pt", "nowhere/own.pt does not exist"),
        ("--model broken.pt", "Cannot use broken.pt"),
        ("--model nonesuch.yaml", "neither a file nor"),
        ("--model set/data.yaml", "does not describe a YOLO model"),
        ("--model yolov8n-seg.yaml", "only plain detection"),
        ("--yolo mosiac=0", 'Did you mean "mosaic"'),
        ("--yolo mosaic=7", "mosaic"),
        ("--yolo nbs=0", "nbs"),
        ("--yolo optimizer=Nonesuch", "available optimizers"),
    ],
)
def test_a_bad_model_or_setting_is_named(run, arguments, cause):
    Path("broken.pt").write_text("<html>")
    with pytest.raises(UsageError, match=cause):
        run(*arguments.split())


@pytest.mark.parametrize(
    "change", [{"activation": "open('ran', 'w')"}, {"backbone": [[-1, 1, "torch_safe_load", ["ran"]]]}]
)
def test_a_model_file_cannot_make_ultralytics_run_its_text(change):
    recipe = {"kind": "detection", "imgsz": 64, "architecture": {**yaml.safe_load(SMALL_MODEL), **change}}
    Path("odd.safetensors").write_bytes(dump_model(ModelFile({}, ("a",), json.dumps(recipe))))
    with pytest.raises(UsageError, match=r"not a plain activation|no supported layer"):
        open_detector(Path("odd.safetensors"))
    assert not Path("ran").exists()


def test_nothing_above_tried_the_network():
    assert ATTEMPTS == []
