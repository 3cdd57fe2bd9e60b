"""`gossipfl run` for detection, with one node."""

import json
import multiprocessing
import os
import platform
import signal
from pathlib import Path
from unittest import mock

import click
import numpy as np
import pytest
import torch
import yaml
from safetensors.numpy import load_file

from gossipfl.api.session import Session
from gossipfl.data.notes import Notes
from gossipfl.errors import GossipError, UsageError
from gossipfl.node.mailbox import Mailbox
from gossipfl.store.model_file import ModelFile, dump_model
from gossipfl.tasks.yolo.growth import CLASS_OUTPUT, grow
from gossipfl.weights.mixing import Pull
from tests.offline import command, outside
from tests.release.stored import Checkpoint
from tests.yolo.shapes import BOMB, SMALL_MODEL, write_set

ATTEMPTS = outside()

from gossipfl.tasks.yolo.bridge.detectors import Detector, open_detector, open_initial_model, with_classes  # noqa: E402
from gossipfl.tasks.yolo.bridge.ema import EmaAdapter  # noqa: E402
from gossipfl.tasks.yolo.bridge.export import exportable_detector  # noqa: E402
from gossipfl.tasks.yolo.bridge.library import ultralytics  # noqa: E402
from gossipfl.tasks.yolo.bridge.loop import DetectionLoop, split_batch  # noqa: E402
from gossipfl.tasks.yolo.bridge.recipe import DetectorRecipe  # noqa: E402
from gossipfl.tasks.yolo.bridge.trainer import FleetTrainer  # noqa: E402

STATE = Path("runs/default")


def small_model():
    return ultralytics.nn.tasks.DetectionModel(yaml.safe_load(SMALL_MODEL), verbose=False)


@pytest.fixture
def run(capsys, tmp_path):
    data = write_set(tmp_path / "set", count=8)
    Path("small.yaml").write_text(SMALL_MODEL)
    usual = ["--data", data, "--model", "small.yaml", "--imgsz", 64, "--epochs", 2, "--batch", 4, "--no-mdns"]
    return lambda *more: command(capsys, "run", *usual, "--port", 0, "--yolo", "plots=False", *more)


@pytest.fixture
def one_worker(monkeypatch):
    """On a CPU, Ultralytics would use none."""
    make_loader = FleetTrainer.get_dataloader

    def with_a_worker(trainer, path, batch_size, rank, mode):
        trainer.args.workers = int(mode == "train")
        return make_loader(trainer, path, batch_size, rank, mode)

    monkeypatch.setattr(FleetTrainer, "get_dataloader", with_a_worker)


def test_an_80_class_checkpoint_gets_a_new_head_and_its_frozen_layers_stay_as_they_are(run):
    given = small_model()
    Path("given.pt").write_bytes(Detector(given, 64).checkpoint())
    Path("set/train/images/0.npy").write_text("the user's own")
    listing = sorted(Path("set").rglob("*"))
    printed = run(
        "--model", "given.pt", "--yolo", "freeze=[0, 1]", "--yolo", "nbs=4,cache=ram", "--epochs", 3
    )
    assert "Caching" not in printed.out + printed.err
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
    assert b"gossipfl." not in (STATE / "weights/best.pt").read_bytes()  # the pickle names no module of ours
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
        weights = next(loop.trainer.model.parameters()).detach().clone()
        seen.append((weights, [name for _ in range(6) for name in next(source)["im_file"]]))
        return train(loop, source)

    monkeypatch.setattr(DetectionLoop, "train", watched)
    for name in ("one", "two"):
        run("--name", name, "--epochs", 1)
    assert torch.equal(seen[0][0], seen[1][0]) and seen[0][1] != seen[1][1]


@pytest.mark.skipif(
    torch.__version__ < "2.4" or platform.machine() != "x86_64", reason="needs torch 2.4 on x86-64"
)
@pytest.mark.parametrize("more", [[], ["--yolo", "channels_last=true"], ["--yolo", "channels_last=false"]])
def test_on_a_cpu_adam_is_fused_and_images_are_channels_last_unless_that_is_turned_off(
    run, monkeypatch, more
):
    if "channels_last" not in ultralytics.utils.DEFAULT_CFG_DICT:
        pytest.skip("this release of Ultralytics has no such setting")
    seen, prepare = set(), FleetTrainer.preprocess_batch

    def watched(trainer, batch):
        batch = prepare(trainer, batch)
        assert not trainer.args.channels_last  # or Ultralytics says that it is ignored
        seen.update(
            (group["fused"], batch["img"].is_contiguous()) for group in trainer.optimizer.param_groups
        )
        return batch

    monkeypatch.setattr(FleetTrainer, "preprocess_batch", watched)
    run(*more)
    assert seen == {(True, "channels_last=false" in more)}


@pytest.mark.usefixtures("one_worker")
def test_mosaic_ends_for_the_last_epochs_and_workers_follow(run, monkeypatch):
    """Only a mosaic has more than one box in an image."""
    boxes, prepare = [], FleetTrainer.preprocess_batch

    def counting(trainer, batch):
        boxes.append(int(batch["batch_idx"].long().bincount(minlength=1).max()))
        return prepare(trainer, batch)

    monkeypatch.setattr(FleetTrainer, "preprocess_batch", counting)
    run("--epochs", 8, "--yolo", "close_mosaic=3,val=false")
    assert len(boxes) == 16 and max(boxes[:10]) > 1 and max(boxes[10:]) == 1
    assert not multiprocessing.active_children()


@pytest.mark.usefixtures("one_worker")
def test_a_worker_leaves_quietly_when_a_service_manager_signals_every_process(run, monkeypatch):
    exit_codes = []

    def stopped(loop, source):
        next(source)
        (worker,) = multiprocessing.active_children()
        os.kill(worker.pid, signal.SIGTERM)  # torch raises in this process unless the worker exits with 0
        worker.join(60)
        exit_codes.append(worker.exitcode)
        raise KeyboardInterrupt

    monkeypatch.setattr(DetectionLoop, "train", stopped)
    with pytest.raises(click.Abort):
        run()
    assert exit_codes == [0]


def test_with_amp_and_two_gpus_in_sight_it_starts_no_ddp_and_scores_in_float32(run, monkeypatch):
    """The trainer is put in the state that 8.3 gives it on such a machine."""
    base, seen = ultralytics.engine.trainer.BaseTrainer, []
    make, evaluate = base.__init__, DetectionLoop.evaluate_live_model
    validate = ultralytics.engine.validator.BaseValidator.__call__

    def with_two_gpus(trainer, *given, **named):
        make(trainer, *given, **named)
        trainer.args.device, trainer.ddp, trainer.world_size = "0,1", True, 2

    def with_amp(loop, classes):
        loop.trainer.amp = True
        scores = evaluate(loop, classes)
        seen.append(("afterwards", loop.trainer.amp))
        return scores

    def watched(validator, trainer):
        seen.append(("scoring", trainer.amp))
        return validate(validator, trainer)

    monkeypatch.setattr(base, "__init__", with_two_gpus)
    monkeypatch.setattr(ultralytics.engine.trainer, "generate_ddp_command", lambda *_: pytest.fail("DDP"))
    monkeypatch.setattr(DetectionLoop, "evaluate_live_model", with_amp)
    monkeypatch.setattr(ultralytics.engine.validator.BaseValidator, "__call__", watched)
    run("--epochs", 0.5)
    assert seen == [("scoring", False), ("afterwards", True)]


@pytest.mark.skipif(
    not hasattr(FleetTrainer, "_build_train_pipeline"), reason="this release does not halve the batch"
)
def test_a_node_with_half_the_fleets_speed_halves_its_batches_and_tells_the_mixing(run, monkeypatch):
    seen, step = set(), Mailbox.step

    def watched(mailbox, samples):
        seen.add((samples, mailbox.step_gain))
        step(mailbox, samples)

    monkeypatch.setattr(Mailbox, "step", watched)
    monkeypatch.setattr(Session, "share", 0.5)
    run("--batch", 8, "--yolo", "nbs=8")
    assert seen == {(4, 2)}


def test_a_batch_that_runs_out_of_memory_is_halved_and_is_not_counted(run, monkeypatch):
    sizes, prepare = [], FleetTrainer.preprocess_batch

    def short_of_memory(trainer, batch):
        sizes.append(len(batch["img"]))
        if len(sizes) == 2:
            raise RuntimeError("CUDA out of memory")
        return prepare(trainer, batch)

    monkeypatch.setattr(FleetTrainer, "preprocess_batch", short_of_memory)
    assert "Reducing to batch=2" in run("--epochs", 1).err
    assert sizes == [4, 4, 2, 2] and json.loads((STATE / "result.json").read_text())["samples_trained"] == 8


@pytest.mark.skipif(
    not hasattr(FleetTrainer, "_build_train_pipeline"), reason="this release does not halve the batch"
)
def test_the_optimizer_that_steps_after_running_out_of_memory_is_the_one_that_is_saved(run, monkeypatch):
    """The pipeline is rebuilt as Ultralytics 8.4.14 to 8.4.120 do it, whichever release this is."""
    stepped, prepare = [], FleetTrainer.preprocess_batch
    rebuild, step = FleetTrainer._build_train_pipeline, FleetTrainer.optimizer_step

    def with_a_new_optimizer(trainer):
        rebuild(trainer)
        trainer.optimizer = trainer.build_optimizer(model=trainer.model, name="AdamW", lr=1e-3, decay=1e-4)
        trainer._setup_scheduler()

    def short_of_memory(trainer, batch):
        if stepped and trainer.batch_size == 4:
            raise RuntimeError("CUDA out of memory")
        return prepare(trainer, batch)

    monkeypatch.setattr(FleetTrainer, "_build_train_pipeline", with_a_new_optimizer)
    monkeypatch.setattr(FleetTrainer, "preprocess_batch", short_of_memory)
    monkeypatch.setattr(FleetTrainer, "optimizer_step", lambda trainer: stepped.append(step(trainer)))
    assert "Reducing to batch=2" in run("--yolo", "nbs=2").err
    saved = Checkpoint.newest(STATE).optimizer
    assert {int(count) for name, count in saved.items() if name.endswith(".step")} == {len(stepped)} != {1}


def test_steps_that_the_amp_scaler_skips_do_not_use_up_a_newcomers_warm_up(run, monkeypatch):
    rates, step = [], FleetTrainer.optimizer_step

    class Overflowing:
        """As torch's scaler on a GPU, where its first 12 steps overflow."""

        def __init__(self):
            self.factor, self.skips = 2.0**16, 12
            self.scale, self.unscale_, self.update = lambda loss: loss, mock.Mock(), mock.Mock()

        def get_scale(self):
            return self.factor

        def step(self, optimizer):
            if self.skips:
                self.factor, self.skips = self.factor / 2, self.skips - 1
            else:
                rates.append(optimizer.param_groups[0]["lr"])
                optimizer.step()

    scaler = Overflowing()

    def with_amp(trainer):
        trainer.scaler = scaler
        step(trainer)

    monkeypatch.setattr(FleetTrainer, "optimizer_step", with_amp)
    monkeypatch.setattr(Session, "progress", 0.5)
    run("--epochs", 12, "--lr", 0.001, "--yolo", "nbs=4,lrf=1,val=false")
    assert rates == pytest.approx([0.0001 * min(count, 10) for count in range(1, 13)])


def test_running_out_of_memory_for_good_leaves_a_crash_dump_and_a_checkpoint(run, monkeypatch):
    prepare = mock.Mock(wraps=FleetTrainer.preprocess_batch, side_effect=[mock.DEFAULT, MemoryError("full")])
    monkeypatch.setattr(FleetTrainer, "preprocess_batch", lambda trainer, batch: prepare(trainer, batch))
    with pytest.raises(GossipError, match="Lower --batch"):
        run("--crash-dumps", "dumps")
    (dump,) = Path("dumps").glob("crash-*.json")
    assert json.loads(dump.read_text())["error"][-1] == "MemoryError: full\n"
    assert any((STATE / "checkpoints").iterdir())


def test_a_merge_survives_a_step_at_rate_0_and_a_replaced_model_replaces_the_average():
    model = small_model()
    optimizer, ema = torch.optim.SGD(model.parameters(), 0), ultralytics.utils.torch_utils.ModelEMA(model)
    with mock.patch("torch.cuda.is_available"):  # or the scaler turns itself off
        scaler = torch.cuda.amp.GradScaler()
    adapter = EmaAdapter(model, optimizer, ema, scaler)
    before, name = adapter.tensors(), "model.0.conv.weight"
    adapter.apply(Pull(0.5, {name: np.ones_like(before[name])}))
    optimizer.step()
    adapter.adopt_ema()
    for holder in (model, ema.ema):
        assert holder.state_dict()[name].numpy() == pytest.approx(before[name] + 1, abs=1e-3)

    ema.updates = 10**5
    ema.ema.state_dict()[name].fill_(np.nan)
    model(torch.full((2, 3, 64, 64), np.nan))
    next(model.parameters()).grad = torch.full(before[name].shape, np.nan)
    scaler.load_state_dict({**scaler.state_dict(), "scale": 2.0**-30})
    adapter.load(before)
    assert scaler.get_scale() == 2**16
    optimizer.step()
    adapter.adopt_ema()
    for key, array in adapter.tensors().items():
        np.testing.assert_allclose(array, before[key], rtol=1e-5, atol=1e-8, err_msg=key)


@pytest.mark.parametrize("name", ["yolov8n.yaml", "yolo11n.yaml", "yolov10n.yaml"])
def test_a_grown_detector_predicts_its_old_classes_as_before_though_its_class_branch_is_wider(name):
    """With 64 classes or fewer, the branch has 64 channels. The last model has two heads."""
    recipe = DetectorRecipe(64, open_initial_model(name).architecture)
    before, after = ("b", "a"), ("a", *map(str, range(68)), "b")
    old, fresh = (
        ultralytics.nn.tasks.DetectionModel(with_classes(recipe.architecture, len(classes)), verbose=False)
        for classes in (before, after)
    )
    images, shapes = torch.rand(2, 3, 64, 64), {key: tuple(v.shape) for key, v in fresh.state_dict().items()}
    file = ModelFile({key: v.numpy().copy() for key, v in old.state_dict().items()}, before, recipe.to_json())
    fresh.load_state_dict({key: torch.tensor(v) for key, v in grow(file, after, file.recipe, shapes).items()})
    assert fresh.model[-1].cv3[0][-1].in_channels == 70

    def logits(model):
        """In training mode, as with untrained BatchNorm statistics no signal would reach the head."""
        found = []
        for key, layer in model.named_modules():
            if CLASS_OUTPUT.match(f"{key}.bias"):
                layer.register_forward_hook(lambda layer, given, output: found.append(output))
        model.train()(images)
        assert len(found) == (6 if "v10" in name else 3)
        return found

    for was, now in zip(logits(old), logits(fresh)):
        assert was.std() > 0.01 and torch.allclose(now[:, [-1, 0]], was, atol=1e-4)
        assert now[:, 1:-1].sigmoid().max() < 0.001


def test_the_check_of_an_export_compares_a_box_even_if_the_model_is_sure_of_none():
    Path("untrained.pt").write_bytes(Detector(small_model(), 64).checkpoint())
    model = exportable_detector(Path("untrained.pt"), None, Notes())
    with torch.no_grad():
        output = open_detector(Path("untrained.pt")).model.eval()(torch.from_numpy(model.noise))[0].numpy()
    assert output[:, 4:].max() < 0.25
    output[:, 0] += 16
    assert model.differences(model.noise, output)["boxes"] == pytest.approx(0.25, abs=1e-3)


def test_each_piece_of_a_batch_keeps_the_boxes_of_its_images():
    owners = torch.tensor([0.0, 0, 2, 3, 4, 4])
    batch = {"img": torch.arange(5.0), "batch_idx": owners, "cls": owners[:, None], "bboxes": owners[:, None]}
    pieces = list(split_batch(batch, 3))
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
        ("--model bomb.yaml", "over 64 KiB"),
        ("--model yolov8n-pose.yaml", "only boxes and masks"),
        ("--yolo mosiac=0", 'Did you mean "mosaic"'),
        ("--yolo mosaic=7", "mosaic"),
        ("--yolo nbs=0", "nbs"),
        ("--yolo optimizer=Nonesuch", "available optimizers"),
    ],
)
def test_a_bad_model_or_setting_is_named(run, arguments, cause):
    Path("broken.pt").write_text("<html>")
    Path("bomb.yaml").write_text(BOMB + SMALL_MODEL)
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


def test_segmentation_trains_scores_plots_predicts_and_exports(run, capsys, tmp_path):
    Path("masks.yaml").write_text(SMALL_MODEL.replace("Detect, [nc]", "Segment, [nc, 8, 16]"))
    with pytest.raises(UsageError, match="no outline"):
        run("--model", "masks.yaml")
    for file in tmp_path.glob("set/*/labels/*.txt"):
        label, x, y, side, _ = map(float, file.read_text().split())
        corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * side / 2 + [x, y]
        file.write_text(" ".join(map(str, [int(label), *corners.ravel()])))
    run("--model", "masks.yaml", "--yolo", "plots=True")
    assert "mask_mAP50" in json.loads((STATE / "result.json").read_text())["metrics"]
    header, *rows = (STATE / "results.csv").read_text().splitlines()
    assert rows and {"train/seg_loss", "metrics/mAP50(M)", "val/box_loss"} <= set(header.split(","))
    assert {"results.png", "confusion_matrix.png"} <= {file.name for file in STATE.iterdir()}
    assert ultralytics.YOLO(str(STATE / "weights/best.pt")).task == "segment"
    found = command(capsys, "predict", "set/valid/images/0.png", "--json", "--confidence", 0).out
    assert all("outline" in row for row in json.loads(found)["predictions"])
    assert "mask_mAP50" in command(capsys, "evaluate", "--data", "set").out
    assert "Checked" in command(capsys, "export").out
