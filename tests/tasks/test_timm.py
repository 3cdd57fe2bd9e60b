"""A pretrained model, with the real weights from the model hub."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from gossipfl.data.images.pixels import conform
from gossipfl.data.recipe import Recipe
from gossipfl.tasks.classify import models, pretrained
from gossipfl.tasks.classify.augment import augmented
from testbed.processes import GOSSIPFL
from tests.tasks.helpers import picture, refusal

NAME = "timm/resnet18.a1_in1k"


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


def test_augmentation_keeps_an_images_colour_and_range():
    torch.manual_seed(0)
    red = torch.tensor([0.8, 0.1, 0.1]).view(1, 3, 1, 1) * (torch.rand(16, 1, 12, 12) / 2 + 0.5)
    changed = augmented(red)
    assert changed.shape == red.shape and 0 <= changed.min() < changed.max() <= 1
    assert (changed.argmax(1) == 0).all() and not torch.allclose(changed, red, atol=0.1)


def test_names_keep_their_meaning_and_a_typo_gets_a_hint(timm):
    names = ["resnet18", "timm/resnet18", "resnet18.a1_in1k", "mobilenetv3_small_050"]
    found = list(map(models.full_model_name, names))
    assert found == ["resnet18", NAME, NAME, "timm/mobilenetv3_small_050.lamb_in1k"]
    assert 'Did you mean "resnet18.a1_in1k"' in refusal(models.full_model_name, "timm/resnet18.a1_inlk")


def test_an_image_gives_what_timms_own_preprocessing_does(timm):
    recipe = Recipe("images", NAME, channels=3, **pretrained.preprocessing(NAME))
    ours = pretrained.build(recipe, 1000, pretrained=True).eval()
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (6, 9, 3), np.uint8)).resize((600, 400))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    x = models.to_input(conform(image, recipe.imgsz, 3, recipe.crop, recipe.bicubic)[None], "cpu")
    with torch.no_grad():
        assert (ours(x).softmax(1) - theirs(transform(image)[None]).softmax(1)).abs().max() < 0.03


@pytest.mark.extras
def test_an_offline_device_takes_the_weights_from_a_peer_and_never_trains_without(timm, start, lan, tmp_path):
    """So few steps leave the accuracy to chance, which `benchmarks.photos` measures."""
    published = (
        timm.create_model("resnet18.a1_in1k", pretrained=True).layer4[1].conv2.weight.data
    )  # now cached
    flags = ["--model", NAME, "--imgsz", 32, "--epochs", 3]
    cached, offline = (
        ["env", "HF_HUB_OFFLINE=1", *more, *GOSSIPFL, "run", *flags]
        for more in ([], [f"HF_HUB_CACHE={tmp_path}/none"])
    )
    for shade in range(30):
        picture(tmp_path / f"set/red/{shade}.png", (220, shade, 0), mode="RGB")
        picture(tmp_path / f"set/blue/{shade}.png", (0, shade, 220), mode="RGB")
    data = ["--data", tmp_path / "set"]
    alone = start("alone", *offline, *data, host=lan.add_host(), timeout=1, no_mdns=1)
    nodes = [
        start(name, *command, *data, host=lan.add_host(), wait_for=2)
        for name, command in (("a", cached), ("b", offline))
    ]
    assert alone.exit_code() == 1 and "No peer has them either" in alone.log
    results = [node.result() for node in nodes]
    assert results[0]["model_sha256"] == results[1]["model_sha256"]
    final = load_file(nodes[1].state / "model.safetensors")
    (ours,) = (tensor for name, tensor in final.items() if name.endswith("layer4.1.conv2.weight"))
    assert 0 < (ours - published).norm() < 0.1 * published.norm()
    assert "supplied" in nodes[1].events("model taken")[0]["detail"]
    user = start(
        "user",
        *GOSSIPFL,
        "predict",
        "--json",
        "--model",
        nodes[1].state,
        data[1] / "red/0.png",
        host=lan.add_host(),
    )
    recipe = Recipe("images", NAME, channels=3, **{**pretrained.preprocessing(NAME), "imgsz": 32})
    model = pretrained.build(recipe, 2, pretrained=False).eval()
    model.load_state_dict(final)
    pixels = conform(Image.open(data[1] / "red/0.png"), 32, 3, recipe.crop, recipe.bicubic)
    expected = ["blue", "red"][model(models.to_input(pixels[None], "cpu")).argmax()]
    assert user.exit_code() == 0 and json.loads(user.output)["predictions"][0]["label"] == expected
