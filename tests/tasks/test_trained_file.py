"""`predict` on images, with a task file whose model returns its input."""

import numpy as np
import pytest
import torch
from PIL import Image

from gossipfl.tasks.trained_file import TrainedTaskFile
from tests.tasks.helpers import refusal, save_model, write

TASK = """
import random, numpy, torch
from PIL import Image
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 16, bias=False))
tensor = lambda image: torch.tensor(numpy.array(image, "f4"))[None]
class Photos(list):
    pass
train_data = Photos([(torch.zeros(1, 4, 4), torch.zeros(16))])
"""
PIXELS = np.arange(32, dtype=np.uint8).reshape(4, 8)


@pytest.fixture
def predict(tmp_path):
    write(tmp_path / "new/README.txt", "Photos of the site, taken in May.\n")
    write(tmp_path / "new/broken.png", "x")
    Image.fromarray(PIXELS).save(tmp_path / "new/photo.png")
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 16, bias=False))
    torch.nn.init.eye_(model[1].weight)
    weights = save_model(tmp_path / "model.safetensors", model, (), None)

    def with_task(lines, name="new"):
        task = TrainedTaskFile(write(tmp_path / "task.py", TASK + lines), weights, None)
        return task.predict([tmp_path / name], torch.device("cpu"))

    return with_task


@pytest.mark.parametrize("crop", ["RandomCrop", "RandomResizedCrop"])
def test_augmentation_is_left_out_and_a_random_crop_takes_the_centre(predict, crop):
    pytest.importorskip("torchvision")
    steps = f"T.{crop}(4), T.RandomHorizontalFlip(), tensor, T.RandomErasing(1, inplace=True)"
    found = predict(f"from torchvision import transforms as T\ntrain_data.transform = T.Compose([{steps}])")
    assert [row.value for row in found.rows] == [PIXELS[:, 2:6].ravel().tolist()]
    assert any("augmentation" in note and crop in note for note in found.notes)


@pytest.mark.parametrize("noise", ["random.random()", "numpy.random.rand()", "torch.rand(1)"])
def test_a_random_step_of_ones_own_is_refused(predict, noise):
    message = refusal(
        predict, f"train_data.transform = lambda image: tensor(image) + {noise}", "new/photo.png"
    )
    assert "is random" in message and "preprocess(path)" in message


@pytest.mark.parametrize(
    "line",
    [
        "train_data.transform = lambda image: tensor(image)[..., :4]",
        "preprocess = lambda path: tensor(Image.open(path))[..., :4]",
    ],
)
def test_a_folders_stray_files_are_skipped_but_not_a_named_one(predict, line):
    found = predict(line)
    assert [row.value for row in found.rows] == [PIXELS[:, :4].ravel().tolist()]
    assert "README.txt" in found.notes[0] and "broken.png" in found.notes[0]
    with pytest.raises(Exception, match="README"):
        predict(line, "new/README.txt")


def test_a_fault_of_the_task_file_is_not_hidden_by_a_stray_file(predict):
    assert "no `transform`" in refusal(predict, "")
