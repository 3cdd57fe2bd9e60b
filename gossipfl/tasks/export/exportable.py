"""A model as a float32 ONNX graph, with the means to check any file made from it."""

from __future__ import annotations

import contextlib
import inspect
import io
import itertools
import json
import os
import sys
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Callable, Iterator, Sequence, TypeVar

import numpy as np
import torch

from gossipfl.data.notes import Notes
from gossipfl.data.recipe import ANOMALY, REGRESS
from gossipfl.data.unlabelled import read_batches
from gossipfl.errors import GossipError, UsageError
from gossipfl.tasks.classify.models import Scale, to_input
from gossipfl.tasks.classify.predict import load_classifier, stored_threshold
from gossipfl.weights.tensor_bytes import Array

T = TypeVar("T")

MAX_SAMPLES = 128
OPSET = 13  # the newest that JetPack 4's TensorRT 8.2 reads, and the first with per-channel int8


@dataclass(frozen=True)
class Exportable:
    """A model's float32 ONNX graph, with the inputs and the comparison that check an export of it."""

    graph: bytes
    samples: list[Array]  # real inputs, each a batch of one; there may be none
    noise: Array  # the input to check on if there are no samples
    differences: Callable[[Array, Array], dict[str, float]]  # of an output from torch's, on a scale of 0 to 1
    metadata: dict[str, str] = field(default_factory=dict)
    scaling: tuple[Array, Array] | None = None  # a table's means and deviations, which the graph still lacks


def exportable_classifier(model_path: Path, data: Path | None, notes: Notes) -> Exportable:
    model, recipe, classes = load_classifier(model_path)
    model.eval()
    noise = torch.rand(2, *recipe.input_shape, generator=torch.Generator().manual_seed(0))
    layers, scaling = model, None
    if isinstance(model, torch.nn.Sequential) and isinstance(scale := model[0], Scale):
        layers, scaling = model[1:], (scale.mean.numpy(), scale.std.numpy())
        noise = scale.mean + scale.std * (2 * noise - 1)
    samples: list[Array] = []
    if data:
        # Reservoir sampling: folders list their classes one after another, so the first would not do.
        rng, counter = np.random.RandomState(0), itertools.count(1)
        for _, batch in read_batches([data], recipe, notes):
            for row, seen in zip(batch, counter):
                if (slot := len(samples) if seen <= MAX_SAMPLES else rng.randint(seen)) < MAX_SAMPLES:
                    samples[slot : slot + 1] = [to_input(row[None].copy(), "cpu").numpy()]
        if not samples:
            raise UsageError(" ".join([f"--data {data} holds no sample that can be read.", *notes.lines()]))

    output = {REGRESS: "value", ANOMALY: "error"}.get(recipe.task, "logits")
    metadata = {"classes": json.dumps(classes), "recipe": recipe.to_json()}
    if threshold := stored_threshold(model_path):
        metadata["threshold"] = str(threshold)
    return replace(traced(model, layers, noise, output, scaling), samples=samples, metadata=metadata)


def traced(
    model: torch.nn.Module,
    layers: torch.nn.Module,
    noise: torch.Tensor,
    output: str,
    scaling: tuple[Array, Array] | None = None,
) -> Exportable:
    """`layers` are the model's, less its scaling if that is given. `output` names what it gives."""
    graph, first = io.BytesIO(), "scaled" if scaling else "input"
    tracing = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    # torch writes attention, as in a vision transformer, only from opset 14.
    attention = any("Attention" in kind.__name__ for layer in model.modules() for kind in type(layer).__mro__)
    with quiet_conversion():
        torch.onnx.export(
            layers,
            (noise,),
            graph,  # type: ignore[arg-type]
            input_names=[first],
            output_names=[output],
            dynamic_axes={first: {0: "batch"}, output: {0: "batch"}},
            opset_version=14 if attention else OPSET,
            **tracing,  # type: ignore[arg-type]
        )

    def differences(x: Array, found: Array) -> dict[str, float]:
        with torch.no_grad():
            expected, given = model(torch.from_numpy(x)), torch.from_numpy(found)
        if output == "logits":
            return {"scores": float((expected.softmax(1) - given.softmax(1)).abs().max())}
        return {"scores": float(((expected - given).abs() / (1 + expected.abs())).max())}

    return Exportable(graph.getvalue(), [], noise.numpy(), differences, scaling=scaling)


@contextlib.contextmanager
def quiet_conversion(tool: str = "onnxruntime") -> Iterator[None]:
    """Silences an exporter, including its C++ output, and turns whatever it raises into a GossipError."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            os.dup2(nowhere.fileno(), 2)
            yield
    except Exception as error:
        raise GossipError(
            f"The model cannot be converted ({' '.join(str(error).split()):.200}). "
            f"A newer torch than {torch.__version__}, or a newer {tool}, may manage it."
        ) from None
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)


def evenly_spaced(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: -(-len(items) // most) or 1]
