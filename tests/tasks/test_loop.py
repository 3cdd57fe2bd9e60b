import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from gossipfl.data.recipe import Column, Recipe
from gossipfl.data.source import Data
from gossipfl.data.split import Share
from gossipfl.errors import GossipError
from gossipfl.options.definitions import TaskOptions
from gossipfl.tasks import task_data
from gossipfl.tasks.classify.arrays import array_task
from gossipfl.tasks.classify.models import build_model
from gossipfl.tasks.devices import mixed_precision, to_device
from gossipfl.tasks.loop import Loop, default_optimizer
from gossipfl.tasks.run import explain_out_of_memory
from gossipfl.tasks.scores import score
from gossipfl.tasks.task_file import FileTask

CPU = torch.device("cpu")
MODEL = "torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2))"


def over_arrays(model, x):
    y = np.ones(len(x), np.int64)
    optimizer = default_optimizer(model, None, supplied=False)
    return array_task(model, optimizer, Data(x, y, x, y, "", y), "ab", TaskOptions())


def built_in(count):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2))
    return over_arrays(model, np.ones((count, 3), "f4"))


def from_file(count, train_data="rows", device=CPU):
    rows = f"torch.utils.data.TensorDataset(torch.ones({count}, 3), torch.ones({count}).long())"
    Path("task.py").write_text(f"import torch\nmodel, rows = {MODEL}, {rows}\ntrain_data = {train_data}")
    return FileTask(Path("task.py"), TaskOptions(), None, Share(), device).read()[0]


def from_a_loader_that_drops_short_batches(count):
    return from_file(count, "torch.utils.data.DataLoader(rows, 64, drop_last=True)")


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (built_in, 1),
        (built_in, 5),
        (from_file, 1),
        (from_file, 5),
        (from_a_loader_that_drops_short_batches, 5),
    ],
)
def test_a_node_with_fewer_samples_than_a_batch_trains(make, count, monkeypatch):
    monkeypatch.syspath_prepend(".")  # restores the path, which a task file adds to
    task = make(count)
    assert task.samples == count
    loop = Loop(task)
    losses = [float(loop.step(0)[1]) for _ in range(10)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(("skew", "steps", "limit"), [(0, 300, 2), (0.5, 300, 6), (1, 300, 10), (1, 75, 4)])
def test_gradients_are_clipped_less_the_more_the_data_differ_and_the_longer_the_round(skew, steps, limit):
    model = torch.nn.Linear(3, 2)
    model.weight.data = torch.tensor([[1.0] * 3, [-1.0] * 3])
    loop = Loop(over_arrays(model, np.full((4, 3), 100, "f4")))
    for _ in range(steps + 1):
        loop.step(1, skew=skew)  # at a rate of 0
    assert float(sum(each.grad.square().sum() for each in model.parameters())) == pytest.approx(
        limit**2, 1e-3
    )


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(12, "Cannot allocate memory"),
        RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":838'),
        RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. "),
    ],
)
def test_every_way_of_saying_out_of_memory_names_the_setting_to_lower(error):
    with pytest.raises(GossipError, match="Lower --batch"), explain_out_of_memory():
        raise error


def test_another_error_is_not_blamed_on_memory():
    with pytest.raises(RuntimeError, match="illegal memory access"), explain_out_of_memory():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.mark.skipif(torch.__version__ < "2.1", reason="an older torch lacks operators for meta tensors")
@pytest.mark.parametrize("kind", ["images", "table", "file"])
def test_a_step_neither_mixes_devices_nor_waits_for_one(kind, monkeypatch):
    """A meta tensor holds no values, so reading one fails, as does using it with one on the CPU."""
    monkeypatch.syspath_prepend(".")
    meta = torch.device("meta")
    if kind == "file":
        task = from_file(5, device=meta)
    else:
        recipe = Recipe(kind, "cnn" if kind == "images" else "mlp", 8, 1, (Column("x"),))
        x = np.ones((5, *recipe.input_shape), np.uint8 if kind == "images" else np.float32)
        task = over_arrays(build_model(recipe, 2).to(meta), x)
    loop = Loop(task)
    assert all(loop.step(0.5)[1].is_meta for _ in range(2))
    inputs, target = next(task.batches())
    assert inputs[0].is_meta and target.is_meta


def test_a_batch_goes_to_a_gpu_from_pinned_memory_with_no_wait():
    tensor = mock.Mock(is_cuda=False)
    to_device(tensor, "cuda:0")
    assert tensor.mock_calls == [
        mock.call.pin_memory(),
        mock.call.pin_memory().to("cuda:0", non_blocking=True),
    ]


@pytest.mark.parametrize(
    ("capability", "calls"), [((7, 2), []), ((8, 7), [mock.call("cuda", dtype=torch.bfloat16)])]
)
def test_mixed_precision_is_used_where_it_needs_no_loss_scaling(capability, calls):
    with mock.patch("torch.cuda.get_device_capability", return_value=capability), mock.patch(
        "torch.autocast"
    ) as autocast:
        mixed_precision(torch.device("cuda"))
    assert autocast.mock_calls == calls


def test_scores_count_each_class_and_may_be_restricted_to_an_earlier_versions():
    logits = torch.tensor([[3.0, 1, 0], [1, 2, 3], [2, 1, 0], [0, 1, 2]])
    batches, loss = [((logits,), torch.tensor([0, 1, 1, 2]))], torch.nn.functional.cross_entropy
    whole = score(torch.nn.Identity(), batches, loss, "abc")
    assert whole.confusion_matrix(3) == [[1, 0, 0], [1, 0, 1], [0, 0, 1]]
    figures = whole.evaluation("abc").figures
    assert figures.classes == {"a": (1, 2, 1), "b": (2, 0, 0), "c": (1, 2, 1)} and figures.samples == 4
    assert (figures.metrics["accuracy"], figures.metrics["macro_f1"]) == pytest.approx((0.5, 4 / 9))
    earlier = score(torch.nn.Identity(), batches, loss, "abc", ["B", "a"]).evaluation("abc")
    assert earlier.correct.tolist() == [True, True, False]
    assert earlier.figures.metrics["val_loss"] == pytest.approx(
        loss(logits[:3, :2], torch.tensor([0, 1, 1])).item()
    )
    assert score(torch.nn.Identity(), [], loss).evaluation(()).figures.metrics == {}


def test_a_task_files_changed_data_gets_another_id_and_its_first_data_keeps_its_own(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(".")
    opaque = "class Opaque(torch.utils.data.Dataset):\n    def __len__(self): return 5\n"
    opaque += "    def __getitem__(self, index): return torch.zeros(3), 0\n"
    for train_data in ("(np.load(path), np.zeros(5, int))", "Opaque()"):
        source = (
            f"import numpy as np, torch\nmodel = {MODEL}\n{opaque}def train_data(path): return {train_data}"
        )
        Path("task.py").write_text(source)
        file, ids = FileTask(Path("task.py"), TaskOptions(Path("x.npy")), None, Share(), CPU, watch=True), []
        for value in (0, 1, 1, 0):
            np.save("x.npy", np.eye(5, 3) * value)
            os.utime("x.npy", (value, value))
            task, fingerprint = file.read()
            ids.append(task_data.data_id("first", fingerprint, tmp_path))
            assert task.sample_ids is None if train_data == "Opaque()" else len(set(task.sample_ids)) == 5
        assert ids[0] == ids[3] == "first" != ids[1] == ids[2]
        (tmp_path / task_data.FIRST_DATA_FILE).unlink()
