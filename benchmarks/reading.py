"""How the time and memory of reading grow with the data: a usual size, and ten times that.

    python -m benchmarks.reading

Each reading is in a new process. Its memory is the peak, less that before it began.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Callable

import click
import numpy as np
from PIL import Image

from benchmarks.report import print_table, ratio, save_results
from benchmarks.usage import peak_bytes
from gossipfl.data.detect import open_source
from gossipfl.data.holdout import HoldOut
from gossipfl.data.split import Share
from gossipfl.data.summary import agree
from gossipfl.tasks.yolo.data.finding import find_detection_set
from gossipfl.tasks.yolo.data.reader import DetectionReader

BOXES = 8  # in an image


def write_table(folder: Path, rows: int) -> None:
    values = np.random.default_rng(0).normal(size=(rows, 9))
    values[:, -1] = np.arange(rows) // 50 % 4
    np.savetxt(folder / "log.csv", values, "%g", ",", header="a,b,c,d,e,f,g,h,label", comments="")


def write_images(folder: Path, count: int) -> list[str]:
    for index in range(count):
        Image.new("RGB", (64, 64), index).save(folder / f"{index}.png")
    return [f"{index}.png" for index in range(count)]


def write_coco(folder: Path, count: int) -> None:
    names = write_images(folder, count)
    document = {
        "images": [{"id": at, "file_name": name, "width": 64, "height": 64} for at, name in enumerate(names)],
        "annotations": [
            {"image_id": at // BOXES, "category_id": 1, "bbox": [at % BOXES, 4, 20, 20]}
            for at in range(BOXES * count)
        ],
        "categories": [{"id": 1, "name": "bolt"}],
    }
    (folder / "annotations.json").write_text(json.dumps(document))


def write_voc(folder: Path, count: int) -> None:
    corners = "<xmin>{}</xmin><ymin>4</ymin><xmax>30</xmax><ymax>30</ymax>"
    boxes = "".join(
        f"<object><name>bolt</name><bndbox>{corners.format(at)}</bndbox></object>" for at in range(BOXES)
    )
    for name in write_images(folder, count):
        text = f"<filename>{name}</filename><size><width>64</width><height>64</height></size>{boxes}"
        (folder / name).with_suffix(".xml").write_text(f"<annotation>{text}</annotation>")


def read_table(folder: Path) -> None:
    source = open_source(folder)
    recipe, _ = agree([source.summary()], model=None, imgsz=None, window=32)
    source.divide(HoldOut(), recipe)
    source.load(recipe, source.classes)


def read_boxes(folder: Path) -> None:
    DetectionReader(find_detection_set(folder), Share.parse(None, None, 0)).read()


def measure(read: Callable[[Path], None], folder: Path) -> tuple[float, int]:
    before, began = peak_bytes(os.getpid()), time.process_time()
    read(folder)
    return time.process_time() - began, peak_bytes(os.getpid()) - before


CASES = {
    "A table of 50,000 rows, --window 32": (write_table, read_table, 50_000),
    "COCO, 1,000 images": (write_coco, read_boxes, 1000),
    "Pascal VOC, 1,000 images": (write_voc, read_boxes, 1000),
}


@click.command(help=__doc__)
def main() -> None:
    results: dict[str, list[tuple[float, int]]] = {}
    for name, (write, read, size) in CASES.items():
        for count in (size, 10 * size):
            with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(
                1
            ) as pool:
                write(Path(folder), count)
                results.setdefault(name, []).append(pool.apply(measure, (read, Path(folder))))
    rows = [
        [name, f"{small[0]:.2f}", f"{small[1] / 1e6:.0f}", *map(ratio, large, small)]
        for name, (small, large) in results.items()
    ]
    print_table("Reading", ["", "CPU s", "MB", "Time at ten times the size", "Memory"], rows)
    save_results("reading", results)


if __name__ == "__main__":
    main()
