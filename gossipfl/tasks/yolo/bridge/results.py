"""results.csv and results.png, in the form that Ultralytics gives them."""

from __future__ import annotations

import csv
import inspect
import time
from pathlib import Path
from typing import Any

import torch

from gossipfl.observe.metrics import thin_out
from gossipfl.tasks.yolo.bridge.library import ultralytics
from gossipfl.tasks.yolo.bridge.scoring import loss_parts


class ResultsTable:
    """Adds a row at each validation. Its `epoch` counts the rows, as passes differ from device to device."""

    def __init__(self, path: Path, trainer: Any) -> None:
        self._path, self._trainer, self._began = path, trainer, time.monotonic()
        self._losses: list[torch.Tensor] = []  # since the last row

    def note_step(self) -> None:
        self._losses.append(torch.stack([part.detach() for part in loss_parts(self._trainer.loss_items)]))

    def add_row(self, validated: dict[str, Any]) -> None:
        """Unless nothing has been trained since the last. Raises OSError."""
        losses, self._losses, trainer = self._losses, [], self._trainer
        if not losses:
            return
        names = list(trainer.loss_items if isinstance(trainer.loss_items, dict) else trainer.loss_names)
        old = self._path.read_text(errors="replace").splitlines() if self._path.exists() else []
        last = old[-1].partition(",")[0] if old else ""
        row = {
            "epoch": int(last) + 1 if last.isdecimal() else 1,
            "time": time.monotonic() - self._began,
            **{
                f"train/{name}": part
                for name, part in zip(names, torch.stack(losses).float().mean(0).tolist())
            },
            **{name: value for name, value in validated.items() if name.startswith("metrics/")},
            **{f"val/{name}": part for name, part in zip(names, validated["parts"])},
            **{f"lr/pg{index}": group["lr"] for index, group in enumerate(trainer.optimizer.param_groups)},
        }
        with self._path.open("a", newline="") as file:
            lines = [list(row)] * (not old) + [[f"{value:.6g}" for value in row.values()]]
            csv.writer(file, lineterminator="\n").writerows(lines)
        thin_out(self._path)

    def draw(self) -> None:
        plot = ultralytics.utils.plotting.plot_results
        if self._path.exists():
            with_masks = (
                self._trainer.args.task == "segment" and "segment" in inspect.signature(plot).parameters
            )
            plot(file=self._path, **({"segment": True} if with_masks else {}))
