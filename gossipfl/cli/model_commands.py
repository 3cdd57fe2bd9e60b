"""The commands that use a trained model: `predict`, `evaluate` and `export`."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, Iterable

import click

from gossipfl.cli import words
from gossipfl.cli.flags import flags, json_flag, node_flags, resolve
from gossipfl.cli.printing import say, warn
from gossipfl.errors import UsageError
from gossipfl.observe.logs import printable
from gossipfl.options.definitions import NodeOptions, TaskOptions

_CONFIDENCE = 0.25
_PRECISIONS = click.Choice(["float32", "float16", "int8"])
_OUTPUT = Path("predictions")

model_flag = click.option(
    "--model", type=Path, metavar="PATH", help="A model file or its folder.  [default: PROJECT/NAME]"
)


def _own_result(node: NodeOptions) -> Path:
    from gossipfl.store.folder import MODEL

    folder = node.project / node.name
    if not os.path.lexists(folder / MODEL):
        raise UsageError(
            f"There is no finished run in {folder}. Name another with --name, or a file with --model; "
            "`gossipfl pull` saves a running fleet's model."
        )
    return folder


def _task_file_among(paths: tuple[Path, ...]) -> tuple[Path | None, tuple[Path, ...]]:
    found = next((path for path in paths if path.suffix.lower() == ".py"), None)
    if found and not os.path.isfile(found):
        raise UsageError(f"The task file {found} does not exist.")
    return found, tuple(path for path in paths if path != found)


def _named_model(given: Path | None, flagged: Path | None, node: NodeOptions) -> Path:
    if given and flagged:
        raise UsageError(f"Name one model, not both {given} and {flagged}.")
    return given or flagged or _own_result(node)


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=Path)
@model_flag
@json_flag
@click.option(
    "--output", type=Path, metavar="DIR", help="Where a detector's pictures go.  [default: predictions]"
)
@click.option("--confidence", type=float, metavar="0..1", help="The least that a box needs.  [default: 0.25]")
@click.option("--threshold", type=float, metavar="ERROR", help="Of an anomaly model.  [default: its run's]")
@flags(TaskOptions, only=["data", "device"])
@node_flags(only=["name", "project"])
def predict(
    inputs: tuple[Path, ...],
    model: Path | None,
    as_json: bool,
    output: Path | None,
    confidence: float | None,
    threshold: float | None,
    **parsed: Any,
) -> None:
    """Run a model on images, videos or table rows.

    \b
    gossipfl predict photo.jpg
    gossipfl predict rows.csv --model runs/default/model.safetensors
    gossipfl predict task.py photo.jpg
    gossipfl predict site.mp4 ./photos --name ppe
    """
    node, task = resolve(NodeOptions, parsed), resolve(TaskOptions, parsed)
    if confidence is not None and not 0 <= confidence <= 1:
        raise UsageError(f"--confidence must be from 0 to 1, not {confidence:g}.")
    if threshold is not None and not 0 < threshold < math.inf:
        raise UsageError(f"--threshold must be above 0, not {threshold:g}.")
    task_file, inputs = _task_file_among(inputs)
    if model is None and len(inputs) > 1 and inputs[0].suffix in (".safetensors", ".pt"):
        model, inputs = inputs[0], inputs[1:]
    model = model or _own_result(node)
    from gossipfl.tasks.torch_import import require_torch

    require_torch()
    from gossipfl.tasks.devices import choose_device
    from gossipfl.tasks.yolo import holds_detector

    chosen = choose_device(task.device)
    if not task_file and holds_detector(model):
        from gossipfl.tasks.yolo.predict import Annotator

        output = output or _OUTPUT
        annotator = Annotator(model, chosen, _CONFIDENCE if confidence is None else confidence, output)
        _show_rows(annotator.annotate(inputs), as_json=as_json)
        first, *more = annotator.written
        saved = f"{words.counted(len(more) + 1, 'file')} in {output}" if more else first
        notes = [*annotator.notes.lines(), f"The boxes are drawn on {saved}."]
    else:
        from gossipfl.tasks.classify.predict import predict as classify

        if output or confidence is not None:
            raise UsageError(f"--output and --confidence are for detectors, and {model} is none. Drop them.")
        if task_file:
            from gossipfl.tasks.task_file import report_errors_in
            from gossipfl.tasks.trained_file import TrainedTaskFile

            with report_errors_in(task_file), contextlib.redirect_stdout(sys.stderr):
                predictions = TrainedTaskFile(task_file, model, task.data).predict(inputs, chosen)
        else:
            predictions = classify(model, inputs, str(chosen), threshold)
        _show_rows(predictions.rows, as_json=as_json)
        notes = predictions.notes
    warn(notes)


@click.command()
@click.argument("given", metavar="[MODEL]", required=False, type=Path)
@model_flag
@json_flag
@flags(TaskOptions, only=["data", "label", "device"])
@node_flags(only=["name", "project"])
def evaluate(given: Path | None, model: Path | None, as_json: bool, **parsed: Any) -> None:
    """Score a model on labelled data, class by class.

    \b
    gossipfl evaluate --data ./test-images
    gossipfl evaluate runs/ppe --data data.yaml --json
    """
    node, task = resolve(NodeOptions, parsed), resolve(TaskOptions, parsed)
    if task.data is None:
        raise UsageError("There is nothing to score on. Pass --data PATH.")
    model = _named_model(given, model, node)
    from gossipfl.tasks.torch_import import require_torch

    require_torch()
    from gossipfl.cli.evaluation_view import show_evaluation
    from gossipfl.data.notes import Notes
    from gossipfl.tasks.devices import choose_device
    from gossipfl.tasks.yolo import holds_detector

    device, notes = choose_device(task.device), Notes()
    if holds_detector(model):
        from gossipfl.tasks.yolo.evaluate import evaluate as score_detector

        figures, matrix = score_detector(model, task.data, device, notes)
        used = "the validation images"
    else:
        from gossipfl.tasks.classify.evaluate import evaluate as score_classifier

        figures, matrix, used = score_classifier(model, task.data, task.label, device, notes)
    show_evaluation(figures, matrix, used, as_json=as_json)
    warn(notes.lines())


@click.command()
@click.argument("given", metavar="[TASK.py] [MODEL]", nargs=-1, type=Path)
@model_flag
@click.option("--output", type=Path, metavar="FILE", help="The ONNX file.  [default: beside the model]")
@click.option("--precision", type=_PRECISIONS, default="float32", show_default=True, help="Of the weights.")
@click.option(
    "--data",
    type=Path,
    metavar="PATH",
    help="Samples to check on and to calibrate int8 with. A detector has its run's.",
)
@node_flags(only=["name", "project"])
def export(
    given: tuple[Path, ...],
    model: Path | None,
    output: Path | None,
    precision: str,
    data: Path | None,
    **parsed: Any,
) -> None:
    """Write the model as ONNX, and check the file against torch.

    \b
    gossipfl export --name ppe
    gossipfl export task.py
    gossipfl export runs/default --precision int8 --data ./images
    """
    node, (task_file, given) = resolve(NodeOptions, parsed), _task_file_among(given)
    if len(given) > 1:
        raise UsageError(f"Name one model, not both {given[0]} and {given[1]}.")
    model = _named_model(given[0] if given else None, model, node)
    from gossipfl.tasks.torch_import import require_torch

    require_torch()
    from gossipfl.tasks.export.onnx_file import export as export_onnx

    done = export_onnx(model, output, precision, data, task_file)
    warn(done.notes)
    gaps = f"scores differ from torch's by at most {done.differences['scores']:.2g}"
    if "boxes" in done.differences:
        gaps += f", and boxes by {done.differences['boxes']:.2%} of the image"
    inputs = words.counted(done.samples, "sample") if done.samples else "noise, as there is no --data"
    say(f"Wrote    {done.path} ({precision}, {words.size(done.size)})")
    say(f"Checked  with onnxruntime on {inputs}: {gaps}")


def _show_rows(rows: Iterable[Any], *, as_json: bool) -> None:
    """One line for each image, table row or object, with tabs between its fields."""
    if as_json:
        click.echo(json.dumps({"predictions": [asdict(row) for row in rows]}, indent=2))
        return
    for row in rows:
        if hasattr(row, "label"):
            number = row.score if hasattr(row, "score") else row.confidence
            cells = [printable(row.label), f"{number:.3f}", *getattr(row, "box", ())]
        else:
            cells = [f"{value:.7g}" for value in (row.value if isinstance(row.value, list) else [row.value])]
        print(printable(row.source), *cells, sep="\t")
