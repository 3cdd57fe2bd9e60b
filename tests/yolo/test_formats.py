"""One small set in every format that labelling tools export."""

import json
import zlib

import numpy as np
import pytest

from gossipfl.data.detect import open_source
from gossipfl.data.split import Share
from gossipfl.tasks.yolo.data.finding import find_detection_set
from gossipfl.tasks.yolo.data.reader import DetectionReader
from tests.tasks.helpers import noted, picture, refusal, write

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


def photo(path):
    picture(path, zlib.crc32(bytes(path)) % 2**24, (WIDTH, HEIGHT), "RGB")


def write_xml(file, *classes):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    objects = "".join(f"<object><name>{name}</name>{box}</object>" for name in classes)
    write(file, f"<annotation>{objects}</annotation>")


def write_coco(file, shown, left=1):
    """`shown` has each image's classes."""
    names = sorted({name for classes in shown.values() for name in classes})
    document = {
        "images": [{"id": path, "file_name": path} for path in shown],
        "categories": [{"id": name, "name": name} for name in names],
        "annotations": [
            {"image_id": path, "category_id": name, "bbox": [left, 1, 8, 8]}
            for path, classes in shown.items()
            for name in classes
        ],
    }
    write(file, json.dumps(document))


def shown_in(root):
    """The classes of each folder's images, and the warnings."""
    found, shown = read(root), {}
    for each in (*found.train, *found.val):
        classes = sorted(found.classes[int(label)] for label in each.boxes[:, 0])
        shown.setdefault(each.path.parent.relative_to(root).as_posix(), set()).add(" ".join(classes))
    return shown, " ".join(found.notes.lines())


@pytest.mark.parametrize("form", ["xml", "coco"])
@pytest.mark.parametrize(
    ("classes", "is_detection"),
    [
        ({"cam1": ["hat"], "cam2": ["hat"]}, True),
        ({"hat_day": ["hat", "vest"], "hat_night": ["hat"]}, True),
        ({"cats": ["cat", "person"], "02-Dog": ["dog"]}, False),
        ({"train/cat": ["cat"], "train/dog": ["dog"]}, False),
        ({"healthy": ["leaf"], "sick": ["leaf"]}, False),
    ],
)
def test_the_boxes_tell_whether_folders_are_classes_unless_the_user_does(
    tmp_path, form, classes, is_detection
):
    shown = {f"{folder}/0.png": names for folder, names in classes.items()}
    for path, names in shown.items():
        photo(tmp_path / path)
        if form == "xml":
            write_xml((tmp_path / path).with_suffix(".xml"), *names)
        else:
            write_coco(tmp_path / "annotations.json", shown)
    found = [find_detection_set(tmp_path, boxes=boxes) for boxes in (None, True, False)]
    assert found == [tmp_path if is_detection else None, tmp_path, None]
    assert noted(open_source(tmp_path), "--task detect")


def test_masks_are_neither_classes_nor_images(tmp_path):
    for number in range(6):
        for folder in ("JPEGImages", "SegmentationClass", "AnnotationsDrawn"):
            photo(tmp_path / folder / f"{number}.png")
        write_xml(tmp_path / f"Annotations/{number}.xml", "hat")
    assert shown_in(tmp_path) == ({"JPEGImages": {"hat"}}, "")


def test_coco_files_of_one_image_add_up_and_a_named_split_holds(tmp_path):
    paths = [f"{number}.png" for number in range(4)]
    for path in paths:
        photo(tmp_path / "images" / path)
    write_coco(tmp_path / "all.json", dict.fromkeys(paths, ("car", "person")))
    write_coco(tmp_path / "person_keypoints_train.json", dict.fromkeys(paths[:3], ("dog", "person")))
    write_coco(tmp_path / "val.json", {paths[3]: ["dog"]})
    shown, warnings = shown_in(tmp_path)
    assert shown == {"images": {"car dog person"}} and "Merged" in warnings
    assert [each.path.name for each in read(tmp_path).train] == paths[:3]
    write(tmp_path / "test.json", "")
    assert "not COCO: test.json" in shown_in(tmp_path)[1]
    write_coco(tmp_path / "old.json", {paths[0]: ["car"]}, left=20)
    assert 'different boxes of "car"' in refusal(read, tmp_path)


@pytest.mark.parametrize("left", [0, 3])
@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("{}", "{}"),
        ("JPEGImages/{}_images", "Annotations/{}_images"),
        ("{}/JPEGImages", "{}/Annotations"),
        ("{}/images", "C:/old/{}/images/"),
        ("{}", "{}/"),
    ],
)
def test_boxes_never_land_on_another_image_of_the_same_name(tmp_path, images, labels, left):
    """`labels` is the folder of VOC files or, with a slash, the one that a COCO file states."""
    listed = {}
    for camera, name, present, labelled in (("cam1", "hat", 7, 6), ("cam2", "vest", left, 7)):
        for number in range(present):
            photo(tmp_path / images.format(camera) / f"{number}.png")
        for number in range(labelled):
            if labels.endswith("/"):
                listed[f"{labels.format(camera)}{number}.png"] = [name]
            else:
                write_xml(tmp_path / labels.format(camera) / f"{number}.xml", name)
    if listed:
        write_coco(tmp_path / "annotations.json", listed)
    shown, warnings = shown_in(tmp_path)
    assert shown.pop(images.format("cam1")) == {"hat"} and "not there" in warnings
    assert list(shown.values()) == [{"vest"}] * bool(left)


def test_a_label_that_fits_two_images_or_shares_one_is_named(tmp_path):
    for path in ("images/a/0.png", "images/b/0.png", "images/1.png"):
        photo(tmp_path / path)
    for path in ("Annotations/0.xml", "Annotations/1.xml", "Backup/1.xml"):
        write_xml(tmp_path / path, "hat")
    words = ("Annotations/0.xml (images/a/0.png or images/b/0.png)", "Backup/1.xml (images/1.png)")
    assert all(each in refusal(read, tmp_path) for each in words)


def test_each_label_file_takes_its_names_from_the_nearest_list(tmp_path):
    for camera, names in (("east", "hat\nvest"), ("west", "vest\nboot\nhat")):
        write(tmp_path / "labels" / camera / "classes.txt", names)
        for number in range(6):
            photo(tmp_path / "images" / camera / f"{number}.png")
            write(tmp_path / "labels" / camera / f"{number}.txt", "0 .5 .5 .2 .2\n1 .2 .2 .1 .1")
    assert shown_in(tmp_path) == ({"images/east": {"hat vest"}, "images/west": {"boot vest"}}, "")
    photo(tmp_path / "images/north/0.png")
    write(tmp_path / "labels/north/0.txt", "0 .5 .5 .2 .2")
    assert "north/0.txt lies below neither" in refusal(read, tmp_path)
    write(tmp_path / "labels/north/classes.txt", "boot")
    assert shown_in(tmp_path)[0]["images/north"] == {"boot"}


@pytest.mark.parametrize(
    ("splits", "stems", "warning"),
    [
        ("train: train\nval: train", "abc", "flatters"),
        ("train: train\nval: [train, valid]", "d", "Left out"),
        ("train: elsewhere\nval: valid", "d", ""),
    ],
)
def test_evaluate_never_takes_training_images_for_held_out_either(tmp_path, splits, stems, warning):
    file = write(yolo(tmp_path, write) / "data.yaml", f"{splits}\nnames: {NAMES}")
    _, images, notes = DetectionReader(file, Share()).read_to_score()
    assert "".join(each.path.stem for each in images) == stems
    assert [warning in line for line in notes.lines()] == [True] * bool(warning)
