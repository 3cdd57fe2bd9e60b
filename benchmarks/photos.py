"""A pretrained classifier on a few hundred photos of each class, split unevenly among four nodes.

    python -m benchmarks.photos --data FOLDER/data.yaml

The photos are the boxes of a detection set, cut out. The training set's go to the nodes (Dirichlet 0.5), and
all of the validation and test sets' are scored through `gossipfl predict`. All else is at its default.
"""

from __future__ import annotations

import random
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import click
from PIL import Image

from benchmarks.report import announce, print_table, save_results
from benchmarks.runs import predictions, train
from testbed.processes import GOSSIPFL

NODES = 4
SMALLEST_SIDE = 16  # pixels


def cut_out(sources: list[Path], target: Path, most: int) -> None:
    boxes = defaultdict(list)
    for path in sorted(path for source in sources for path in (source / "images").iterdir()):
        width, height = Image.open(path).size
        for line in (path.parents[1] / "labels" / f"{path.stem}.txt").read_text().splitlines():
            label, *numbers = line.split()
            x, y, w, h = (float(number) * side for number, side in zip(numbers[:4], (width, height) * 2))
            if len(numbers) == 4 and min(w, h) >= SMALLEST_SIDE:
                boxes[label].append((path, (x - w / 2, y - h / 2, x + w / 2, y + h / 2)))
    for label, found in boxes.items():
        (target / label).mkdir(parents=True)
        for index, (path, box) in enumerate(random.Random(0).sample(found, min(most, len(found)))):
            Image.open(path).convert("RGB").crop(box).save(target / label / f"{index}.png")


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=True)
@click.option("--model", default="timm/resnet18.a1_in1k", show_default=True)
@click.option("--imgsz", default=64, show_default=True, help="For the pretrained model.")
@click.option("--per-class", default=200, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(data: Path, model: str, imgsz: int, per_class: int, seed: int) -> None:
    pretrained, results = ("--model", model, "--imgsz", imgsz), {}
    contenders = {
        "default, four nodes": ((), NODES),
        "pretrained, four nodes": (pretrained, NODES),
        "pretrained, pooled data": (pretrained, 1),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cut_out([data.parent / "train"], folder / "photos", per_class)
        cut_out([data.parent / "valid", data.parent / "test"], folder / "test", 10**9)
        files = sorted((folder / "test").glob("*/*.png"))
        for index, (contender, (flags, size)) in enumerate(contenders.items()):
            run = [*GOSSIPFL, "run", "--data", folder / "photos", "--split", "dirichlet:0.5", *flags]
            nodes = train(
                folder / str(index), [[*run, "--shard", f"{at}/{size}"] for at in range(size)], seed=seed
            )
            rows = predictions(nodes[0].state, files)
            results[contender] = statistics.mean(
                row["label"] == path.parent.name for row, path in zip(rows, files)
            )
            announce(f"{contender}: {results[contender]:.1%}")
    print_table(
        f"{len(files)} test photos",
        ["", "Accuracy"],
        [[key, f"{value:.1%}"] for key, value in results.items()],
    )
    save_results("photos", results)


if __name__ == "__main__":
    main()
