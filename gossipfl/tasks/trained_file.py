"""`predict` and `export` for the model of a task file."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from gossipfl.data.files import list_files
from gossipfl.data.images import pixels
from gossipfl.data.notes import Notes
from gossipfl.data.tables.features import read_numbers
from gossipfl.data.tables.sheet import read_sheet
from gossipfl.data.tables.table_files import is_table_name
from gossipfl.data.unlabelled import ROW_BATCH
from gossipfl.errors import UsageError
from gossipfl.store.folder import model_file_at, read_whole_model
from gossipfl.tasks.classify.models import load_weights
from gossipfl.tasks.classify.predict import Predictions, as_rows
from gossipfl.tasks.export.exportable import MAX_SAMPLES, Exportable, evenly_spaced, traced
from gossipfl.tasks.task_file import as_dataset, execute, is_text, value_of
from gossipfl.tasks.transforms import UnknownAugmentation, without_augmentation


class TrainedTaskFile:
    """The file's model with a run's weights. Its data is read only for what `preprocess` does not say."""

    def __init__(self, path: Path, model_path: Path, data: Path | None) -> None:
        file = read_whole_model(model_file_at(model_path))
        self._path, self._data, self._classes, self._names = path, data, file.classes, execute(path)
        model = value_of(self._names.get("model"))
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"{path} does not define `model` as a torch.nn.Module.")
        load_weights(
            model, file.tensors, model_path, frozen_base=is_text(self._names.get("share"), "trainable")
        )
        self._model = model.cpu().eval()

    def predict(self, inputs: Sequence[Path], device: torch.device) -> Predictions:
        notes, rows, model = Notes(), [], self._model.to(device)
        example = None if "preprocess" in self._names else self._dataset()
        faults: dict[Path, Exception] = {}
        for file, named in [(file, file == path) for path in inputs for file in _files(path, notes)]:
            try:
                batches = self._batches(file, example, notes)
            except Exception as error:  # `preprocess` may raise anything at a file that it does not expect
                if named:
                    raise
                faults[file] = error
                reason = str(error).partition("\n")[0].split(". ")[0].rstrip(".") or type(error).__name__
                notes.add("Skipped files", reason if str(file) in reason else f"{file} ({reason})")
                continue
            for sources, x in batches:
                with torch.no_grad():
                    output = model(x.to(device)).float().squeeze(-1)
                output = output.flatten(1) if output.ndim > 2 else output
                rows += as_rows(sources, output, self._classes_of(output, example), None)
        if faults and not rows:  # the task file may be at fault, which a stray file's error would hide
            raise faults[max(faults, key=lambda f: (pixels.is_image_name(f.name), is_table_name(f.name)))]
        if not rows:
            raise UsageError(" ".join(["Found nothing to predict.", *notes.lines()]))
        return Predictions(rows, notes.lines())

    def exportable(self) -> Exportable:
        data = self._dataset()
        chosen = [data[index] for index in evenly_spaced(range(len(data)), MAX_SAMPLES)]
        if not chosen or len(chosen[0]) != 2:
            raise UsageError(f"Export needs samples of one input and a target from {self._path}.")
        samples = [torch.as_tensor(sample[0])[None] for sample in chosen]
        output = "output" if torch.as_tensor(chosen[0][1]).is_floating_point() else "logits"
        graph = traced(self._model, self._model, torch.cat([samples[0]] * 2), output)
        return replace(
            graph, samples=[each.numpy() for each in samples], metadata={"classes": json.dumps(self._classes)}
        )

    def _dataset(self) -> Any:
        name = "val_data" if "val_data" in self._names else "train_data"
        data = as_dataset(value_of(self._names.get(name), self._data), name)
        return data.dataset if isinstance(data, DataLoader) else data

    def _classes_of(self, output: torch.Tensor, data: Any) -> Sequence[str]:
        """None for a model that gives values."""
        numbered = data is not None and not torch.as_tensor(data[0][-1]).is_floating_point()
        if output.ndim != 2 or not (self._classes or numbered):
            return ()
        return [*self._classes, *map(str, range(len(self._classes), output.shape[1]))]

    def _batches(self, file: Path, data: Any, notes: Notes) -> list[tuple[list[str], torch.Tensor]]:
        advice = f"Define `preprocess(path)` in {self._path}, to give the model's input for one file."
        if data is None:
            return [([str(file)], torch.as_tensor(self._names["preprocess"](file))[None])]
        if pixels.is_image_name(file.name):
            return [([str(file)], _image(file, data, advice, notes)[None])]
        example, found = torch.as_tensor(data[0][0]), Notes()
        sheet = read_sheet(file, found)
        x = np.stack([read_numbers(sheet.names[i], [(sheet, i)], found).values for i in sheet.used], 1)
        if x.shape[1] != example.numel() or np.isnan(x).any():
            raise UsageError(
                f"Each row of {file} must be the model's {example.numel():,} numbers. Or: {advice}"
            )
        notes.merge(found)
        notes.add("Rows go to the model as they are, with none of the task file's scaling", str(file))
        batches = torch.from_numpy(x).to(example.dtype).view(-1, *example.shape).split(ROW_BATCH)
        return [
            ([sheet.place(i * ROW_BATCH + row) for row in range(len(batch))], batch)
            for i, batch in enumerate(batches)
        ]


def _image(file: Path, data: Any, advice: str, notes: Notes) -> torch.Tensor:
    while isinstance(data, Subset):
        data = data.dataset
    if not callable(getattr(data, "transform", None)):
        raise UsageError(f"The task's data has no `transform` for images. {advice}")
    mode = "L" if len(data[0][0]) == 1 else "RGB"
    try:
        with pixels.opened(file) as image:
            colour = pixels.upright(image).convert(mode)
        return torch.as_tensor(without_augmentation(data.transform, colour, notes))
    except pixels.UnreadableImage as error:
        raise UsageError(f"Cannot read {file}: {error}.") from None
    except UnknownAugmentation as step:
        raise UsageError(
            f"{step} in the data's `transform` is random, so answers would vary. {advice}"
        ) from None


def _files(path: Path, notes: Notes) -> list[Path]:
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist.")
    return [path / name for name in list_files(path, notes)] if os.path.isdir(path) else [path]
