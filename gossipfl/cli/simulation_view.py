"""What `gossipfl simulate` shows."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Iterator

import click
from rich.console import Console
from rich.progress import Progress

from gossipfl.cli import words
from gossipfl.cli.printing import console, say, table, warn
from gossipfl.observe.logs import printable
from gossipfl.options.definitions import TaskOptions
from gossipfl.protocol.verdict import deciding_metric
from gossipfl.simulation.plot import bar_chart
from gossipfl.simulation.trial import ShowProgress, simulate
from gossipfl.store.files import write_atomically


@contextlib.contextmanager
def progress_bar(out: Console) -> Iterator[ShowProgress]:
    with Progress(console=out, transient=True, disable=not out.is_terminal) as bar:
        task = bar.add_task("Starting", total=1)
        yield lambda what, done: bar.update(task, description=what, completed=done)


def show_simulation(
    nodes: int, task: TaskOptions, task_file: Path | None, plot: Path, *, as_json: bool, **options: Any
) -> None:
    with progress_bar(Console(stderr=True)) as show:
        scores = simulate(nodes, task, task_file, show, **options)
    runs = {
        "fleet": scores.fleet,
        **{f"node {index} alone": metrics for index, metrics in enumerate(scores.alone)},
        "pooled data": scores.pooled,
    }
    cells = {
        run: {name: f"{value:{words.score_format(name)}}" for name, value in metrics.items()}
        for run, metrics in runs.items()
    }
    if as_json:
        click.echo(json.dumps(asdict(scores), indent=2))
    else:
        titles = ["Trained by", *(printable(words.metric_name(name)) for name in scores.fleet)]
        rows = [[run, *(found.get(name, "no data") for name in scores.fleet)] for run, found in cells.items()]
        console().print(table(titles, rows, range(1, len(titles))))
    warn(scores.warnings)
    if not scores.held_out:
        warn(["These scores are of samples that were trained on, so they flatter every model."])
    metric = deciding_metric(scores.fleet)
    if metric is None:
        warn(["Nothing was scored. A task file needs `val_data` or `evaluate` for that."])
        return
    bars = [(run, found[metric], cells[run][metric]) for run, found in runs.items() if metric in found]
    kind = "held-out" if scores.held_out else "training"
    try:
        plot.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(plot, bar_chart(f"{kind.capitalize()} {printable(words.metric_name(metric))}", bars))
    except OSError as error:
        warn([f"Cannot write the plot to {plot}: {error.strerror}."])
        return
    if not as_json:
        say(f"All are scored on the same {kind} samples. The plot is {plot}.")
