"""Two YOLO nodes against plain Ultralytics, each process on one core.

All train the same model from scratch with the same settings: AdamW at 0.002, a step for every batch, one
warm-up epoch, no mosaic, images cached, and validation only at the end. Times run from starting the
processes to their results, so imports, the finish and validation count. Scores are those of the last weights.

\b
single       plain Ultralytics on all images, once for each --seed
unconnected  two plain processes with half the epochs each: the most that this machine gives two nodes
fleet        two `gossipfl run` nodes, both with all images; each divides its batches in two
fleet-100    the same at 100 Mbit/s
fleet-whole  unshaped, with nbs doubled so that batches stay whole: half the steps, at less cost
steps        the step rate of one plain process, of two, and of gloo DDP unshaped and at 100 Mbit/s
halves       plain Ultralytics on each half of the images, the two side by side
halves-fleet two nodes with one of those halves each
classes-fleet two nodes at 1 Mbit/s, each with the images whose commonest class is among its half. A board
             takes its batches about ten times as fast, so this stands for 10 Mbit/s there

Parts may be run one at a time: the tables include earlier results with the same settings.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean
from typing import Any, Dict

import click
import yaml

from benchmarks.crew import start_crew
from benchmarks.report import RESULTS, announce, names_option, print_table, ratio, require_hosts, save_results
from benchmarks.usage import KEEP_FREED_MEMORY
from benchmarks.workers.yolo_ultralytics import UNTIMED_STEPS, YoloJob
from gossipfl.data.split import Shard, Share, Split
from gossipfl.store.keys import new_key
from gossipfl.tasks.yolo.data.reader import DetectionReader
from testbed.namespaces import Lan
from testbed.processes import GOSSIPFL, NodeProcess, wait_until

PARTS = (
    "single",
    "unconnected",
    "fleet",
    "fleet-100",
    "fleet-whole",
    "steps",
    "halves",
    "halves-fleet",
    "classes-fleet",
)
SETTINGS = {
    "optimizer": "AdamW",
    "lr0": 0.002,
    "warmup_epochs": 1,
    "mosaic": 0.0,
    "cache": "ram",
    "val": False,
    "deterministic": False,
}
SCORES = ("mAP50", "mAP50-95", "val_loss")
LONGEST_SECONDS = 6 * 3600
Row = Dict[str, float]


@dataclass(frozen=True)
class Setup:
    data: str
    model: str
    epochs: int
    imgsz: int
    batch: int


class Bench:
    def __init__(self, setup: Setup, folder: Path) -> None:
        self.setup, self.folder = setup, folder
        self.whole = [self._copy(f"whole-{rank}", None) for rank in (0, 1)]
        self.halves = [self._copy(f"half-{rank}", Shard(rank, 2)) for rank in (0, 1)]
        self.by_class = [self._copy(f"classes-{rank}", Shard(rank, 2), by_class=True) for rank in (0, 1)]

    def plain(self, label: str, sets: list[Path], seeds: list[int], epochs: int) -> list[Row]:
        announce(label)
        job = YoloJob(self.setup.model, [self._settings(*pair, epochs) for pair in zip(sets, seeds)])
        began = time.monotonic()
        with start_crew("yolo_ultralytics", job, label=f"yolo {label}", size=len(seeds)) as crew:
            *_, replies = (crew.replies() for _ in range(epochs + 1))
        return [{"seconds": reply.pop("ended") - began, **reply} for reply in replies]

    def step_rate(self, label: str, steps: int, size: int, *, ddp: bool, mbit: float | None = None) -> float:
        """Of each process."""
        announce(label)
        settings = [self._settings(data, 0, UNTIMED_STEPS + steps) for data in self.whole]
        job = YoloJob(self.setup.model, settings, steps, ddp)
        with start_crew("yolo_ultralytics", job, label=f"yolo {label}", size=size, mbit=mbit) as crew:
            crew.replies()
            return mean(crew.ask())

    def fleet(self, label: str, sets: list[Path], mbit: float | None = None, *, nbs: int = 0) -> Row:
        announce(label)
        setup, logs = self.setup, RESULTS / "logs" / f"yolo-{label.replace(' ', '-').replace('/', '')}"
        shutil.rmtree(logs, ignore_errors=True)  # or the nodes would resume the last run
        passed = " ".join(
            f"{name}={value}" for name, value in {**SETTINGS, "nbs": nbs or setup.batch}.items()
        )
        options = {**asdict(setup), "yolo": passed, "device": "cpu", "wait_for": 2, "key": new_key().text}
        with Lan() as lan:
            hosts, began = [lan.add_host(mbit) for _ in sets], time.monotonic()
            nodes = [
                NodeProcess(
                    logs / f"node-{core}",
                    ["taskset", "-c", core, *GOSSIPFL, "run"],
                    host,
                    **{**options, "data": data},
                )
                for core, host, data in zip(sorted(os.sched_getaffinity(0)), hosts, sets)
            ]
            wait_until(lambda: _ended(nodes), f"the nodes; see {logs}", LONGEST_SECONDS)
            seconds, results = time.monotonic() - began, [node.result() for node in nodes]
        if len({result["model_sha256"] for result in results}) != 1:
            raise click.ClickException(f"the nodes ended with different models; see {logs}")
        return {
            "seconds": seconds,
            "batches_per_second": mean(_samples_per_second(node) for node in nodes) / setup.batch,
            "train_loss": mean(_last_epochs_loss(node, setup.epochs) for node in nodes),
            **{name: results[0]["metrics"][name] for name in SCORES},
            **{name: sum(result[name] for result in results) for name in ("samples_trained", "bytes_sent")},
            "exchanges": results[0]["exchanges"],
        }

    def _settings(self, data: Path, seed: int, epochs: int) -> dict[str, Any]:
        sizes = {"imgsz": self.setup.imgsz, "batch": self.setup.batch, "nbs": self.setup.batch}
        return {**SETTINGS, **sizes, "data": str(data), "seed": seed, "epochs": epochs}

    def _copy(self, name: str, shard: Shard | None, *, by_class: bool = False) -> Path:
        """One for each process, since Ultralytics writes a cache beside the labels."""
        given = Path(self.setup.data)
        copy = self.folder / name
        shutil.copytree(given.parent, copy, copy_function=shutil.copyfile)
        classes = len(yaml.safe_load(given.read_text())["names"])
        split = Split.parse(f"classes:{math.ceil(classes / 2)}") if by_class else Split()
        found = DetectionReader(copy / given.name, Share(shard, split, 0)).read()
        found.write(copy / "lists/data.yaml")
        return copy / "lists/data.yaml"


def _ended(nodes: list[NodeProcess]) -> bool:
    codes = [node.process.poll() for node in nodes]
    if any(codes):
        raise click.ClickException(f"a node failed; see {nodes[0].state.parents[2]}")
    return None not in codes


def _samples_per_second(node: NodeProcess) -> float:
    first, *_, last = (row for row in node.rows() if "loss" in row)
    return (last["samples_trained"] - first["samples_trained"]) / (last["seconds"] - first["seconds"])


def _last_epochs_loss(node: NodeProcess, epochs: int) -> float:
    return mean(row["loss"] for row in node.rows() if "loss" in row and row["progress"] > 1 - 1 / epochs)


def _measure(part: str, bench: Bench, seeds: list[int], side_by_side: bool, steps: int) -> dict[str, Row]:
    epochs = bench.setup.epochs
    if part == "single":
        rows = {}
        for group in (
            [seeds[i : i + 2] for i in range(0, len(seeds), 2)] if side_by_side else [[s] for s in seeds]
        ):
            for seed, row in zip(group, bench.plain(f"single {group[0]}", bench.whole, group, epochs)):
                rows[f"single, seed {seed}" + ", beside another" * (len(group) > 1)] = row
        return rows
    if part == "unconnected":
        pair = bench.plain(part, bench.whole, [0, 1], epochs // 2)
        return {part: max(pair, key=lambda row: row["seconds"])}
    if part == "steps":
        cases = {
            "one process": (1, False, None),
            "two unconnected": (2, False, None),
            "gloo DDP": (2, True, None),
            "gloo DDP, 100 Mbit/s": (2, True, 100),
        }
        return {
            label: {"batches_per_second": bench.step_rate(label, steps, size, ddp=ddp, mbit=mbit)}
            for label, (size, ddp, mbit) in cases.items()
        }
    if part == "halves":
        return {
            f"half {i} alone": row for i, row in enumerate(bench.plain(part, bench.halves, [0, 0], epochs))
        }
    if part == "halves-fleet":
        return {"fleet of the halves": bench.fleet(part, bench.halves)}
    if part == "classes-fleet":
        return {"fleet with different classes, 1 Mbit/s": bench.fleet(part, bench.by_class, 1)}
    if part == "fleet-whole":
        return {"fleet, whole batches": bench.fleet(part, bench.whole, nbs=2 * bench.setup.batch)}
    label, mbit = ("fleet, 100 Mbit/s", 100) if part == "fleet-100" else ("fleet", None)
    return {label: bench.fleet(part, bench.whole, mbit)}


def _print(setup: Setup, rows: dict[str, Row]) -> None:
    # A run beside another is slower than one alone, and would flatter every speed-up.
    alone = [row["seconds"] for label, row in rows.items() if "single" in label and "beside" not in label]
    single, unconnected = min(alone, default=None), rows.get("unconnected", {}).get("seconds")

    def cells(label: str, row: Row) -> list[str]:
        compared = row["seconds"] if label.partition(",")[0] in ("unconnected", "fleet") else None
        forms = {
            "seconds": ".0f",
            "batches_per_second": ".3f",
            "mAP50": ".4f",
            "mAP50-95": ".4f",
            "val_loss": ".3f",
            "train_loss": ".3f",
        }
        shown = [format(row[name], form) if name in row else "" for name, form in forms.items()]
        extra = f"{compared / unconnected - 1:+.1%}" if compared and unconnected else ""
        traffic = (
            [str(row["exchanges"]), f"{row['bytes_sent'] / 1e6:.0f}"] if "exchanges" in row else ["", ""]
        )
        return [label, shown[0], ratio(single, compared), extra, *shown[1:], *traffic]

    print_table(
        f"{setup.model}, {setup.epochs} epochs, {setup.imgsz} px, batch {setup.batch}",
        [
            "",
            "Seconds",
            "Speed-up",
            "Over unconnected",
            "Batches/s each",
            *SCORES,
            "train_loss",
            "Exchanges",
            "MB",
        ],
        [cells(label, row) for label, row in rows.items()],
    )


@click.command(help=__doc__)
@click.option(
    "--data",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    required=True,
    help="A data.yaml with its images below its folder. That folder is copied.",
)
@names_option("--only", PARTS, "The parts to run.")
@click.option(
    "--seed", "seeds", type=int, multiple=True, default=[0, 1], show_default=True, help="Of a single run."
)
@click.option(
    "--side-by-side", is_flag=True, help="Run single seeds two at a time. They then give no speed-up."
)
@click.option("--model", default="yolov8n.yaml", show_default=True)
@click.option("--epochs", type=click.IntRange(2), default=12, show_default=True, help="An even number.")
@click.option("--imgsz", type=click.IntRange(64), default=160, show_default=True)
@click.option("--batch", type=click.IntRange(1), default=16, show_default=True)
@click.option(
    "--steps", type=click.IntRange(1), default=30, show_default=True, help="Timed, for each step rate."
)
def main(only: list[str], seeds: list[int], side_by_side: bool, steps: int, **given: Any) -> None:
    require_hosts()
    os.environ.update(KEEP_FREED_MEMORY)
    setup = Setup(**given)
    if setup.epochs % 2:
        raise click.BadParameter(
            "two unconnected processes cannot share an odd number", param_hint="--epochs"
        )
    saved = RESULTS / "yolo.json"
    earlier = json.loads(saved.read_text())["results"] if saved.exists() else {}
    rows = earlier["rows"] if earlier.get("setup") == asdict(setup) else {}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(setup, Path(folder))
        for part in only:
            rows.update(_measure(part, bench, seeds, side_by_side, steps))
            save_results("yolo", {"setup": setup, "rows": rows})
    _print(setup, rows)


if __name__ == "__main__":
    main()
