"""`node.record`, which must be the same with and without a sidecar."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import gossipfl
from gossipfl.adapters.portable import metrics
from gossipfl.errors import UsageError
from gossipfl.observe.metrics import COLUMNS
from testbed.processes import wait_until
from tests.adapters.models import each_device
from tests.fleet.test_boards import row_of
from tests.sidecar.assembled import client


@pytest.mark.parametrize("module", [gossipfl, client], ids=["join", "client"])
def test_figures_reach_the_fleet_and_the_file_without_a_row_for_each_step(
    module, sidecar, fleet, monkeypatch
):
    constants = client if module is client else metrics
    monkeypatch.setattr(constants, "PUBLISH_SECONDS", math.inf)
    if module is client:
        side, where = sidecar("a"), {"socket": "a/gossipfl.sock"}
    else:
        side, where = None, {"node": "a", "project": "a-node/runs"}
    node = module.join({"w": np.ones(3)}, samples=1, **where)
    with pytest.raises(module.GossipError, match=r"record\(\) belongs inside"):
        node.record(loss=1)
    with node:
        node.record(loss=9, accuracy=0.25)
        row_of("a", lambda row: row.metrics == {"loss": 9, "accuracy": 0.25})

        node.record(loss=9)
        with monkeypatch.context() as later:  # the interval is over, and only a step follows
            later.setattr(constants, "PUBLISH_SECONDS", 0)
            node.step(1)
        path = Path(f"a-node/runs/{fleet}/metrics.csv")
        wait_until(lambda: path.read_text().count(",9.0,") == 2, "the second row")

        for loss in range(1000):
            node.step(1)
            node.record(loss=loss, macro_f1=loss / 1000)
    assert not side or side.result()
    rows = csv.DictReader(path.read_text().splitlines())
    shown = [{name: float(row[name]) for name in COLUMNS[6:] if row[name]} for row in rows]
    assert [row for row in shown if row] == [
        {"loss": 9, "accuracy": 0.25},
        {"loss": 9},
        {"loss": 499.5, "macro_f1": 0.999},
    ]


def test_each_column_of_the_file_can_be_recorded():
    held, given = metrics.MetricBuffer(), dict.fromkeys(COLUMNS[COLUMNS.index("loss") :], 0.5)
    held.add(given)
    assert held.due and held.take() == given
    held.add(given)
    assert not held.due


@each_device
def test_a_loss_tensor_is_read_only_when_it_is_shown_and_keeps_no_graph(device, monkeypatch):
    held, loss = (
        metrics.MetricBuffer(),
        torch.full((1,), 60_000.0, dtype=torch.float16, device=device, requires_grad=True),
    )
    with monkeypatch.context() as unread:
        for reader in ("__float__", "__bool__", "item"):
            unread.setattr(torch.Tensor, reader, None)
        for value in (loss, loss, np.float32(30_000)):
            held.add({"loss": value})
    loss.data.zero_()
    held.add({"val_loss": loss, "accuracy": torch.tensor(0.5, device=device)})
    read = []
    monkeypatch.setattr(torch.Tensor, "__float__", lambda tensor: read.append(tensor) or tensor.item())
    assert held.take() == {"loss": 50_000, "val_loss": 0, "accuracy": 0.5}
    assert [tensor.requires_grad for tensor in read] == [False]


def test_a_loop_that_diverges_is_not_stopped_and_shows_its_loss_again_afterwards():
    held = metrics.MetricBuffer()
    held.add({"loss": torch.tensor(math.nan), "val_loss": math.inf, "accuracy": math.nan, "macro_f1": 0})
    assert [name for name, value in held.take().items() if math.isfinite(value)] == ["macro_f1"]
    held.add({"loss": 2})
    assert held.take() == {"loss": 2}


@pytest.mark.parametrize(
    ("given", "kind", "text"),
    [
        ({"a\nb": 0.5}, UsageError, "1 to 64 printable characters"),
        ({"accuracy": 93.5}, UsageError, "accuracy as a share from 0 to 1, not 93.5"),
        ({"mAP50": -1}, UsageError, "from 0 to 1"),
        ({"val_loss": "0.5"}, UsageError, "a single number as val_loss, not '0.5'"),
        ({"val_loss": None}, UsageError, "not None"),
        ({"val_loss": 10**400}, UsageError, "a single number"),
        ({"val_loss": np.ones(3)}, UsageError, "not an array of shape [3]"),
        ({"loss": torch.ones(32)}, UsageError, "not an array of shape [32]"),
    ],
)
def test_a_bad_figure_is_refused_by_name_and_nothing_of_that_call_is_kept(given, kind, text):
    held = metrics.MetricBuffer()
    with pytest.raises(kind) as refusal:
        held.add({"loss": 1, **given})
    assert text in str(refusal.value) and held.take() == {}
