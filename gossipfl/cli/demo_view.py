"""What `gossipfl demo` shows."""

from __future__ import annotations

import time

from rich import box
from rich.console import Console
from rich.table import Table

from gossipfl.cli.simulation_view import progress_bar
from gossipfl.demo.scenario import run_demo
from gossipfl.errors import GossipError


def show_demo() -> None:
    console, began = Console(highlight=False), time.monotonic()
    console.print("Four nodes learn to read handwritten digits. Each sees only a few of the ten.\n")
    with progress_bar(console) as show:
        rows = run_demo(
            lambda line: console.print(f"[dim]{time.monotonic() - began:3.0f} s[/]  {line}", soft_wrap=True),
            show,
        )
    table = Table("Node", "Digits seen", box=box.SIMPLE_HEAD, title="\nAccuracy on all ten digits")
    table.add_column("Alone", justify="right")
    table.add_column("In the fleet", justify="right", style="bold green")
    table.add_column("Model")
    table.add_column("")
    for row in rows:
        scores = f"{row.alone:.1%}", f"{row.together:.1%}"
        table.add_row(row.node, " ".join(row.digits), *scores, row.model_sha256[:8], row.note)
    console.print(table)
    if len({row.model_sha256 for row in rows}) > 1:
        raise GossipError("The nodes did not end with one model.")
    console.print(
        "Every node holds the same model. On your own devices: gossipfl run --data PATH", soft_wrap=True
    )
    console.print(
        "[dim]Data: UCI Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.",
        soft_wrap=True,
    )
