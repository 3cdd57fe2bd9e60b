"""One small set in every format that labelling tools export."""

import json

import numpy as np
import pytest

from gossipfl.data.split import Share
from gossipfl.tasks.yolo.data.finding import find_detection_set
from gossipfl.tasks.yolo.data.reader import DetectionReader
from tests.tasks.helpers import picture, refusal, write

NAMES = ["bolt", "écrou"]
WIDTH, HEIGHT = 64, 32
# Each image's split, and each object's class and corners
IMAGES = {
    "a": ("train", [(0, 8, 4, 24, 12), (1, 32, 0, 64, 32)]),
    "b": ("train", [(1, 0, 16, 16, 24)]),
    "c": ("train", []),
    "d": ("valid", [(0, 16, 8, 48, 24)]),
}


def lines(objects):
    return "".join(
        f"{c} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} {(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
        for c, x0, y0, x1, y1 in objects
    )


def image(path):
    picture(path, ord(path.stem), (WIDTH, HEIGHT))


def yolo(root, save):
    for stem, (split, objects) in IMAGES.items():
        image(root / split / "images" / f"{stem}.png")
        save(root / split / "labels" / f"{stem}.txt", lines(objects))
    save(root / "classes.txt", "\n".join(NAMES))
    return root


def data_yaml(root, save):
    save(yolo(root, save) / "data.yaml", f"train: train/images\nval: valid/images\nnames: {NAMES}\n")
    return root


def darknet(root, save):
    for stem, (_, objects) in IMAGES.items():
        image(root / "obj" / f"{stem}.png")
        save(root / "obj" / f"{stem}.txt", lines(objects))
    for split in ("train", "valid"):
        save(
            root / f"{split}.txt",
            "".join(f"data/obj/{s}.png\n" for s, each in IMAGES.items() if each[0] == split),
        )
    save(root / "obj.names", "\n".join(NAMES) + "\n\n")
    return save(
        root / "obj.data",
        "classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n",
    )


def voc(root, save):
    for stem, (_, objects) in IMAGES.items():
        image(root / "JPEGImages" / f"{stem}.png")
        boxes = "".join(
            f"<object><name>{NAMES[c]}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>\n"
            f"<xmax>{x1}.0</xmax><ymax>{y1}</ymax></bndbox></object>"
            for c, x0, y0, x1, y1 in objects
        )
        head = '<?xml version="1.0" encoding="utf-8"?>\n<annotation><filename>IMG_1.jpg</filename>'
        save(root / "Annotations" / f"{stem}.xml", f"{head}<size><width>0</width></size>{boxes}</annotation>")
    save(root / "ImageSets/Main/val.txt", "d\n")
    return root


def coco(root, save):
    for split in ("train", "valid"):
        stems = [stem for stem, each in IMAGES.items() if each[0] == split]
        for stem in stems:
            image(root / split / f"{stem}.png")
        document = {
            "categories": [
                {"id": 0, "name": "parts", "supercategory": "none"},
                *({"id": 9 + c, "name": name, "supercategory": "parts"} for c, name in enumerate(NAMES)),
            ],
            "images": [
                {"id": s, "file_name": f"C:\\set\\{s}.png", "width": WIDTH, "height": HEIGHT} for s in stems
            ],
            "annotations": [
                {
                    "image_id": s,
                    "category_id": 9 + c,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "segmentation": [[x0, y0, x1, y0, x1, y1]],
                }
                for s in stems
                for c, x0, y0, x1, y1 in IMAGES[s][1]
            ],
        }
        save(root / split / "_annotations.coco.json", json.dumps(document, indent=1, ensure_ascii=False))
    return root


def read(data, **options):
    return DetectionReader(find_detection_set(data), Share(), **options).read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("form", [data_yaml, yolo, darknet, voc, coco])
def test_every_format_gives_the_same_boxes_and_nothing_is_written(tmp_path, form, encoding):
    data = form(tmp_path / "set", lambda path, text: write(path, text.replace("\n", "\r\n").encode(encoding)))
    before = sorted(tmp_path.rglob("*"))
    found = read(data)
    assert found.classes == tuple(NAMES) and not found.notes.lines()
    assert [[each.path.stem for each in part] for part in (found.train, found.val)] == [
        ["a", "b", "c"],
        ["d"],
    ]
    for each in (*found.train, *found.val):
        assert each.boxes.ravel().tolist() == list(map(float, lines(IMAGES[each.path.stem][1]).split()))
    assert sorted(tmp_path.rglob("*")) == before


def test_segmentation_gets_outlines_and_refuses_a_set_of_boxes(tmp_path):
    (outline,) = read(coco(tmp_path / "coco", write), outlines=True).val[0].outlines
    assert np.array_equal(outline * [WIDTH, HEIGHT], [[16, 8], [48, 8], [48, 24]])
    assert "no outline" in refusal(read, voc(tmp_path / "voc", write), outlines=True)


def test_a_confidence_is_dropped_and_training_images_never_pass_for_held_out(tmp_path):
    root = yolo(tmp_path, write)
    write(root / "train/labels/b.txt", "1 .5 .5 .25 .25 0.87\n")
    found = read(write(root / "data.yaml", f"train: train/images\nval: train/images\nnames: {NAMES}"))
    assert found.train[1].boxes.tolist() == [[1, 0.5, 0.5, 0.25, 0.25]] and found.seen
    assert ["confidence" in found.notes.lines()[0], "flatters" in found.notes.lines()[1]] == [True, True]


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("a.json", '{"version": "5", "shapes": []}', "LabelMe format"),
        ("annotations.xml", "<annotations><image/></annotations>", "CVAT XML format"),
        ("a.txt", "0 .5 .5 .2 .2", "classes.txt"),
        ("coco.json", '{"images": [{"id": 1', "coco.json is not COCO JSON"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "defines entities"),
    ],
)
def test_what_cannot_be_read_is_named_for_what_it_is(tmp_path, file, text, words):
    image(tmp_path / "a.png")
    write(tmp_path / file, text)
    assert words in refusal(read, tmp_path)


def test_class_folders_that_come_with_boxes_are_still_for_a_classifier(tmp_path):
    for name, stem in (("cat", "a"), ("dog", "b")):
        image(tmp_path / name / f"{stem}.png")
        write(tmp_path / name / f"{stem}.xml", "<annotation></annotation>")
    assert find_detection_set(tmp_path) is None


def test_a_damaged_split_is_an_error_and_spaces_around_a_name_make_no_new_class(tmp_path):
    file = coco(tmp_path, write) / "train/_annotations.coco.json"
    write(file, file.read_text("utf-8").replace(f'"{NAMES[0]}"', f'" {NAMES[0]} "'))
    assert read(tmp_path).classes == tuple(NAMES)
    write(file, "")
    assert "train/_annotations.coco.json is not COCO JSON" in refusal(read, tmp_path)
