"""One trial: a model, a split and a schedule, the same for gossipfl and for FedAvg."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Mapping

import numpy as np
import torch
from torch import nn

from benchmarks import fashion, models
from gossipfl.data.split import Split, partition

BOARD_STEP_SECONDS = 0.005  # a guess at a GPU board's, for models of this size
BOARD_IDLE_CORES = 2.0
BOARD_SLOWDOWN = 3  # of gossipfl's own code on its processor, against this machine's


@dataclass(frozen=True)
class Trial:
    model: str
    split: str  # as --split takes it
    optimizer: str
    epochs: float
    speeds: tuple[float, ...] = (1,) * 8
    seed: int = 0
    batch: int = 64
    mbit: float = 100
    step_seconds: float = BOARD_STEP_SECONDS  # of the fastest node
    budget: bool = True  # without one, each node makes `epochs` passes at a constant rate
    pulled: bool = False  # half-way, by `gossipfl pull`
    data: str = fashion.DEFAULT_FOLDER

    def slowness(self, node: int) -> float:
        return max(self.speeds) / self.speeds[node]


@dataclass(frozen=True)
class Score:
    final: float
    worst_node: float  # each node's own model at its last step
    seconds: float
    bytes_per_node: float
    steps_per_exchange: float
    half_way: float = 0.0  # the server's model, or what `gossipfl pull` gives


@lru_cache(maxsize=2)
def load(folder: str, part: str) -> fashion.Samples:
    return fashion.load(folder, part)


def make_model(name: str, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    if name == "batchnorm":
        model = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 32), nn.ReLU(), nn.Linear(32, 10)),
        )
    elif name == "mlp":
        layers = (nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
        return nn.Sequential(nn.Flatten(), *layers)
    else:
        return models.make_model(name, seed)
    return model.to(memory_format=torch.channels_last)


class Learner:
    """One node's model, optimizer and data. With None for the node, the data of all."""

    def __init__(self, trial: Trial, node: int | None) -> None:
        train = load(trial.data, "train")
        parts = partition(train.labels.numpy(), len(trial.speeds), Split.parse(trial.split), trial.seed)
        index = np.unique(np.concatenate(parts)) if node is None else parts[node]
        self._classes = train.labels[np.concatenate(parts)].unique()
        self.samples = len(index)
        self.model = make_model(trial.model, trial.seed)
        self.optimizer = _optimizer(trial.optimizer, self.model)
        self._trial = trial
        self._peak = self.optimizer.param_groups[0]["lr"]
        ours = fashion.Samples(train.images[index], train.labels[index])
        self._batches = fashion.batches(ours, min(trial.batch, self.samples), 1000 * trial.seed + (node or 0))

    def step(self, progress: float) -> int:
        factor = (1 + math.cos(math.pi * progress)) / 2 if self._trial.budget else 1
        self.optimizer.param_groups[0]["lr"] = self._peak * factor
        images, labels = next(self._batches)
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(images), labels).backward()
        self.optimizer.step()
        return len(labels)

    def accuracy(self) -> float:
        """On the classes that the fleet holds: four nodes with two each hold only eight."""
        test = load(self._trial.data, "t10k")
        index = torch.isin(test.labels, self._classes).nonzero().flatten()
        return fashion.accuracy(self.model, fashion.Samples(test.images[index], test.labels[index]))


def accuracy_of(trial: Trial, tensors: Mapping[str, np.ndarray]) -> float:
    judge = Learner(trial, 0)
    judge.model.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
    return judge.accuracy()


def _optimizer(name: str, model: nn.Module) -> Any:
    if name == "adamw":
        return torch.optim.AdamW(model.parameters(), 2e-3)
    return torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=1e-4)
