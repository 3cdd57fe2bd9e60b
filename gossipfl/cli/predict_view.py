"""What `gossipfl predict` shows: one line for each image or row, with tabs between its fields."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Sequence

import click

from gossipfl.observe.logs import printable
from gossipfl.tasks.run import require_torch


def show_predictions(model: Path, inputs: Sequence[Path], device: str | None, *, as_json: bool) -> None:
    require_torch()
    from gossipfl.tasks.devices import choose_device
    from gossipfl.tasks.predict import predict

    predictions = predict(model, inputs, str(choose_device(device)))
    for note in predictions.notes:
        click.echo(f"gossipfl: {printable(note)}", err=True)
    if as_json:
        click.echo(json.dumps({"predictions": [asdict(row) for row in predictions.rows]}, indent=2))
    else:
        for row in predictions.rows:
            print(f"{printable(row.source)}\t{printable(row.label)}\t{row.confidence:.3f}")
