"""One node of the fault benchmark, as a program: an MLP on its part of Fashion-MNIST.

Eight must share a small machine, so each sleeps after every step, as if on a slow device of its own.
It prints a JSON line about every second, and another when it has finished.
"""

from __future__ import annotations

import contextlib
import json
import math
import sys
import time
from dataclasses import dataclass
from typing import Any, Callable, Iterator
from unittest import mock

import numpy as np
import torch
from torch import nn

import gossipfl
from benchmarks import fashion
from gossipfl.adapters.mixing import MixingAdapter
from gossipfl.node.exchange.mixes import Mixes
from gossipfl.weights import guards

BATCH = 16
STEP_SECONDS = 0.02
RATE = 0.02
NOISE = 0.05  # of each weight, at each exchange; the weights themselves are about as large
SIDES = (range(5), range(5, 10))  # the classes of the first half of the nodes, and of the second
VICES = ("nan", "huge", "noise", "negated")


@dataclass(frozen=True)
class Job:
    data: str
    rank: int
    nodes: int
    epochs: float
    vice: str = ""


def main(job: Job) -> None:
    torch.set_flush_denormal(True)
    half = job.nodes // 2
    train = _of_classes(fashion.load(job.data, "train"), SIDES[job.rank // half])
    ours = fashion.Samples(*(part[job.rank % half :: half].clone() for part in (train.images, train.labels)))
    del train
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    batches, sign = fashion.batches(ours, BATCH, job.rank), -1 if job.vice == "negated" else 1
    joining = gossipfl.join(model, optimizer, samples=len(ours.labels), epochs=job.epochs)
    with _tampering(job.vice), joining as node:
        steps, said_at = 0, -math.inf
        while not node.done:
            if time.time() - said_at >= 1:
                said_at = time.time()
                _say(at=said_at, steps=steps, progress=node.progress)
            optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * node.progress)) / 2
            images, labels = next(batches)
            optimizer.zero_grad()
            (sign * nn.functional.cross_entropy(model(images), labels)).backward()
            optimizer.step()
            time.sleep(STEP_SECONDS)
            node.step(len(labels))
            steps += 1
    test = fashion.load(job.data, "t10k")
    _say(sides=[fashion.accuracy(model, _of_classes(test, classes)) for classes in SIDES])


@contextlib.contextmanager
def _tampering(vice: str) -> Iterator[None]:
    """Spoils the weights that it sends, with its own guards off, and takes no pull."""

    def spoiling(read: Callable[..., Any]) -> Callable[..., Any]:
        def spoiled(adapter: Any, *arguments: Any) -> Any:
            sound = adapter.tensors()
            factor = {"nan": math.nan, "huge": 1e6}.get(vice, 1)
            noise = NOISE * (vice == "noise")
            adapter.load({n: factor * a + noise * np.random.randn(*a.shape) for n, a in sound.items()})
            found = read(adapter, *arguments)
            adapter.load(sound)
            return found

        return spoiled

    with contextlib.ExitStack() as patches:
        if vice in ("nan", "huge", "noise"):
            reads = {name: spoiling(getattr(MixingAdapter, name)) for name in ("project", "read_into")}
            patches.enter_context(mock.patch.multiple(MixingAdapter, **reads))
            patches.enter_context(mock.patch.object(guards, "check", lambda *_: 0.0))
            patches.enter_context(mock.patch.object(Mixes, "_hand_over", lambda *_: None))
        yield


def _of_classes(samples: fashion.Samples, classes: range) -> fashion.Samples:
    chosen = (classes.start <= samples.labels) & (samples.labels < classes.stop)
    return fashion.Samples(samples.images[chosen], samples.labels[chosen])


def _say(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
