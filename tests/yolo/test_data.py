"""data.yaml and label files as people have them. None of this needs Ultralytics."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gossipfl.data.split import Shard, Share, Split
from gossipfl.errors import UsageError
from gossipfl.tasks.yolo.data import data_yaml, paths
from gossipfl.tasks.yolo.data.finding import find_detection_set
from gossipfl.tasks.yolo.data.labels import parse_labels
from gossipfl.tasks.yolo.data.reader import DetectionReader
from tests.yolo.shapes import BOMB, COLOURS, write_set

WHOLE = Share(None, Split(), 0)
SPLITS = "train: train/images\nval: valid/images\n"
NAMES = "names: [red, green, blue]\n"
ROBOFLOW = f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n\nnc: 3\n{NAMES}"
ROBOFLOW += "\nroboflow:\n  version: 2\n"


@pytest.fixture
def root(tmp_path):
    return write_set(tmp_path / "sets" / "ppe").parent


def opened(file, text=None, share=WHOLE):
    if text is not None:
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return DetectionReader(file, share).read()


def assert_whole(found, root):
    assert found.classes == tuple(COLOURS)
    for pictures, split in [(found.train, "train"), (found.val, "valid")]:
        assert sorted(picture.path for picture in pictures) == sorted((root / split / "images").iterdir())
        assert all(len(picture.boxes) == 1 for picture in pictures)


@pytest.mark.parametrize(
    "text",
    [
        ROBOFLOW,
        "path: ../drive/MyDrive/Dataset/data.yaml\n" + ROBOFLOW,
        f"path: /content/datasets/ppe-2\n{SPLITS}{NAMES}",
        f"train: /home/ann/ppe/train/images\nval: /home/ann/ppe/valid/images/\n{NAMES}",
        f"train: C:\\Users\\ann\\train\\images\nval: D:/data/valid/images\n{NAMES}",
        f'path: "C:\\Users\\ann\\new"\ntrain: ".\\train\\images"\nval: valid\\images\n{NAMES}',
        f"path: .\n{SPLITS}{NAMES}",
        f"path: ppe\n{SPLITS}{NAMES}",
        f"train: train\nvalid: valid\ntest: null\n{NAMES}",
        f"train: [../train/images]\nval:\n  - valid/images\n{NAMES}",
        f"train: train/images\nval:\ntest: valid/images\n{NAMES}",
        f"{SPLITS}names: [\n  'red',\n  'green', 'blue'\n]\n",
        f"{SPLITS}names:\n\t1: green\n\t0: red\n\t2: blue\n",
        f"\ufeff# Données 数据\n{ROBOFLOW}".replace("\n", "\r\n"),
        ROBOFLOW.encode("utf-16"),
        " ".join(ROBOFLOW.split()),
        "train: train val: valid names: 0: red 1: green 2: blue",
        "{train: train, val: valid, names: [red, green, blue]}",
        f"{SPLITS}{NAMES}download: |\n  open('ran', 'w')\nother: !!python/object/apply:open [ran, w]\n",
    ],
)
def test_every_usual_data_yaml_resolves(root, text):
    assert_whole(opened(root / "data.yaml", text), root)
    assert not Path("ran").exists()


@pytest.mark.parametrize(("place", "path"), [("sets", "ppe"), ("sets", "./ppe/"), ("sets/configs", "../ppe")])
def test_path_may_be_a_subfolder_or_a_sibling(tmp_path, root, place, path):
    assert_whole(opened(Path(place, "data.yaml"), f"path: {path}\n{SPLITS}{NAMES}"), root)


def test_lists_of_images_resolve_line_by_line(root):
    forms = ["./train/images/{}.png", "/old/ppe/train/images/{}.png", "C:\\ppe\\train\\images\\{}.png"]
    lines = [forms[index % 3].format(index) for index in range(7)]
    (root / "train.txt").write_text("\r\n".join([*lines, "", lines[0]]))
    found = opened(root / "data.yaml", f"train: train.txt\nval: valid\n{NAMES}")
    assert_whole(found, root)
    assert "6.png" in found.notes.lines()[0]


def test_a_roboflow_export_is_not_mistaken_for_another_unpacked_above_it(root):
    write_set(root.parent, seed=5)
    assert_whole(opened(root / "data.yaml", ROBOFLOW), root)


def test_a_missing_split_lists_the_paths_tried_and_never_takes_another_splits_images(root):
    (root / "images").symlink_to(root / "train/images")
    with pytest.raises(UsageError, match=f"Tried /old/eval/val/images, .*{root}/val/images"):
        opened(root / "data.yaml", f"train: train\nval: /old/eval/val/images\n{NAMES}")


def test_classes_that_yaml_would_take_for_other_things_stay_text(root):
    found = opened(root / "data.yaml", f"{SPLITS}names: [no, none, 1, null, 1.10, 安全帽]")
    assert found.classes == ("no", "none", "1", "null", "1.10", "安全帽")
    found.write(root / "resolved/data.yaml")
    again = opened(root / "resolved/data.yaml")
    assert (again.classes, again.data_id) == (found.classes, found.data_id)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must have the lines"),
        (NAMES, "no `train:`"),
        (SPLITS, "must list the classes"),
        (f"{SPLITS}nc: 4\n{NAMES}", "`nc:` is 4, but `names:` has 3"),
        (f"{SPLITS}nc: 999999999", "over 10,000 classes"),
        (f"{SPLITS}names: {{1: a, 2: b}}", "0 is missing"),
        (f"{SPLITS}names: [a, b\nnc: 2\n", "line 4 is not valid YAML"),
        (f"{SPLITS}{NAMES}kpt_shape: [17, 3]", "only boxes"),
        (f"train: train/images/0.png\n{NAMES}", "no `val:` line"),
        ("a: " + "[" * 100_000, "nested"),
        ("#" * 300_000, "over 256 KiB"),
        (f"{SPLITS}names: [a, ' ']", "class 1 has no name"),
        (f"a: &a {'x' * 257}\n{SPLITS}names: [b, *a, *a]", "class 1 has over 256 characters"),
        (f"a: &a {'x' * 4097}\ntrain: [*a, *a]\n{NAMES}", "must be a path"),
        (f"train: [&a train{',*a' * 1000}]\n{NAMES}", "over 1,000 paths"),
        (f"{BOMB}train: *a40\n{NAMES}", "must be a path"),
        (f"{BOMB}{SPLITS}names: *a40", "must list the classes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_data_yaml_is_refused_with_its_cause(root, text, cause):
    with pytest.raises(UsageError, match=cause):
        opened(root / "data.yaml", text)


def test_a_split_has_a_limit_however_its_images_are_named(root, monkeypatch):
    monkeypatch.setattr(paths, "MAX_FILES", 6)
    (root / "six.txt").write_text("".join(f"train/images/{index}.png\n\n" for index in range(6)))
    (root / "seven.txt").write_text("train/images/0.png\r" * 7)
    assert_whole(opened(root / "data.yaml", f"train: [six.txt, ./six.txt]\nval: valid\n{NAMES}"), root)
    for train, cause in [("seven.txt", "over 6 lines"), ("[six.txt, valid]", "over 6 images")]:
        with pytest.raises(UsageError, match=cause):
            opened(root / "data.yaml", f"train: {train}\n{NAMES}")


def test_a_pipe_is_never_opened(root):
    (root / "train/labels/0.txt").unlink()
    os.mkfifo(root / "train/labels/0.txt")
    assert "no label file" in opened(root / "data.yaml").notes.lines()[0]
    with pytest.raises(UsageError, match="not there"):
        opened(root / "data.yaml", f"train: train/labels/0.txt\n{NAMES}")


@pytest.mark.parametrize(("lines", "cause"), [(10_001, "over 10,000 boxes"), (500_000, "over 4 MiB")])
def test_a_label_file_has_limits(lines, cause):
    with pytest.raises(ValueError, match=cause):
        parse_labels(b"0 1 1 1 1\n" * lines, 1)


@given(st.lists(st.sampled_from([*ROBOFLOW.split(), *"\n\t[]{}:,-'\"&*!|\\\0", " ", " ", "\n  ", "\\ud800"])))
def test_any_yaml_is_read_or_refused(tmp_path_factory, pieces):
    file = tmp_path_factory.getbasetemp() / "any.yaml"
    file.write_text(SPLITS + "".join(pieces))
    try:
        assert all(name.encode() is not None for name in data_yaml.read_data_yaml(file).names)
    except UsageError as error:
        assert str(file) in str(error)


@given(st.lists(st.sampled_from(["0", "2", "3", "0.5", "1", "-1", "nan", "inf", "1e9", "0,5", "x", "\n"])))
def test_any_label_file_gives_sound_boxes_or_names_a_line(words):
    try:
        boxes = parse_labels(f"1 .5 .5 {' '.join(words)}".encode(), 3).boxes
    except ValueError as error:
        assert str(error).startswith("line ")
    else:
        assert set(boxes[:, 0]) <= {0, 1, 2} and ((boxes[:, 1:] >= 0) & (boxes[:, 1:] <= 1.02)).all()


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf1 0.5 0.25 0.5 0.25\r\n\r\n",
        "1.0\t0,5  0,25 0,5 0,25".encode("utf-16"),
        b"1 .5 .25 .5 .25\n1 0.5 0.25 0.5 0.25",
        b"1 0.25 0.125 0.75 0.125 0.5 0.375",
    ],
)
def test_label_files_are_read_however_they_were_saved(data):
    assert parse_labels(data, 2).boxes.tolist() == [[1, 0.5, 0.25, 0.5, 0.25]]


def test_bad_files_are_named_and_only_usable_images_count(root):
    (root / "train/labels/0.txt").write_text("3 0.5 0.5 0.1 0.1")
    (root / "train/labels/1.txt").write_text("0 32 32 10 10")
    (root / "train/images/2.png").write_bytes((root / "train/images/2.png").read_bytes()[:900])
    (root / "train/labels/3.txt").unlink()
    found = opened(root / "data.yaml")
    assert [len(picture.boxes) for picture in found.train] == [0, 1, 1]
    for fault in ("0.txt (line 1: class 3, where the ids are 0 to 2)", "not in pixels", "2.png (cut short"):
        assert fault in found.notes.lines()[0]
    assert "3.png" in found.notes.lines()[1]

    for label in (root / "train/labels").iterdir():
        label.write_text("80 0.5 0.5 0.1 0.1")
    with pytest.raises(UsageError, match=r"None of the training images .*0\.txt \(line 1: class 80"):
        opened(root / "data.yaml")


def test_copies_of_a_set_share_an_id_and_other_labels_change_it(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy")
    assert find_detection_set(copy) == copy / "data.yaml"
    assert opened(copy / "data.yaml").data_id == opened(root / "data.yaml").data_id
    (copy / "train/labels/0.txt").write_text("1 0.5 0.5 0.1 0.1")
    assert opened(copy / "data.yaml").data_id != opened(root / "data.yaml").data_id


def test_shards_and_held_out_images_keep_the_copies_of_a_photo_together(tmp_path):
    file = write_set(tmp_path / "many", count=60)
    for path in [*file.parent.glob("train/*/*")]:
        path.rename(path.with_name(f"photo{int(path.stem) % 30}.rf.{path.name}"))
    shards = [opened(file, f"train: train\n{NAMES}", Share(Shard(i, 2), Split(), 0)) for i in (0, 1)]
    parts = [shards[0].train, shards[1].train, shards[0].val]
    photos = [{picture.path.name.split(".")[0] for picture in part} for part in parts]
    assert all(photos) and sum(map(len, photos)) == 30 and sum(map(len, parts)) == 60

    one_class = opened(file, share=Share(Shard(1, 3), Split("classes", 1), 0)).train
    assert set(np.concatenate([picture.boxes[:, 0] for picture in one_class])) == {1}
