"""What happens in one run, drawn from its seed."""

from __future__ import annotations

import random
from dataclasses import dataclass

from testbed.shapes import SHAPES

_SIZES = (*[2] * 9, *[3] * 12, *[4] * 4, 5, 6, 7)
_FAULTS = ("kill", "power cut", "partition", "one way", "suspend", "resets", "diverge", "away")


@dataclass(frozen=True)
class Device:
    host: str
    starts: float
    data: int  # twins share it
    samples: int
    step_seconds: float
    first_weights: int  # their seed
    reports_rate: bool  # its learning rate, as a torch optimizer does


@dataclass(frozen=True)
class Fault:
    kind: str
    at: float
    seconds: float
    hosts: tuple[str, ...]  # the first is the one it befalls, or all are one side of a partition
    step: int | None  # it waits for this step of the first host's exchanges
    factor: float  # by which diverging weights grow


@dataclass(frozen=True)
class Schedule:
    seed: int
    devices: tuple[Device, ...]
    faults: tuple[Fault, ...]
    steady: bool  # nothing changes a node's weight or replaces its model, so the fleet's mean is known
    epochs: float
    delay: float
    loss: float
    bits: int
    parts: bool  # the model travels in several
    large_model: bool
    large_fleet: bool  # tables travel as digests
    robust: bool
    stay: bool
    mdns: bool
    may_resume: bool  # as `gossipfl run` does, and `join` does not
    matrix: bool  # the model is one that the low-rank exchange factors
    shape: str  # of the network; empty where all can dial all
    slow_host: str  # one whose link is slow, if any


BATCH = 10


def draw(seed: int) -> Schedule:
    rng = random.Random(seed)
    steady, robust = rng.random() < 0.1, rng.random() < 0.08
    seconds = rng.uniform(2, 6) * (4 if robust else 1)  # of training, if all were there throughout
    one_start = steady or rng.random() < 0.5
    devices: list[Device] = []
    for index in range(max(rng.choice(_SIZES), 3 * robust)):
        odd = bool(index) and not steady
        data, samples = index, rng.randint(20, 60) * (not odd or rng.random() > 0.12)
        if odd and rng.random() < 0.2:
            twin = rng.choice(devices)
            data, samples = twin.data, twin.samples
        starts = rng.uniform(2, seconds + 4) if odd and rng.random() < 0.15 else rng.uniform(0, 0.5)
        step_seconds = 0.4 * (rng.choice((0.5, 1, 1, 1, 3)) if odd else 1)
        first_weights, reports_rate = 0 if one_start else index, bool((seed + index) % 3)
        devices.append(Device(f"n{index}", starts, data, samples, step_seconds, first_weights, reports_rate))

    hosts = [device.host for device in devices]
    faults = []
    for _ in range(0 if steady else rng.choice((0, 1, 1, 1, 2, 2, 3, 4))):
        kind, order = rng.choice(_FAULTS), rng.sample(hosts, len(hosts))
        involved = order[: rng.randint(1, len(hosts) - 1) if kind == "partition" else 2]
        faults.append(
            Fault(
                kind,
                at=rng.uniform(0, seconds + 3),
                seconds=rng.choice((0.3, 1, 1, 3, 3, 6, 11)) * rng.uniform(0.8, 1.2),
                hosts=tuple(involved),
                step=rng.randrange(12) if rng.random() < 0.6 else None,
                factor=rng.choice((float("nan"), float("inf"), 1e12, 1e6)),
            )
        )
    speed = sum(BATCH / device.step_seconds for device in devices if device.samples)
    parts = rng.random() < 0.2
    return Schedule(
        seed,
        tuple(devices),
        tuple(faults),
        steady,
        epochs=round(seconds * speed / sum({d.data: d.samples for d in devices}.values()), 2),
        delay=rng.choice((0.01, 0.03, 0.1)),
        loss=rng.choice((0, 0, 0.02, 0.1)),
        bits=rng.choice((4, 4, 4, 8, 32)),
        parts=parts,
        large_model=parts and rng.random() < 0.5,
        large_fleet=rng.random() < 0.15,
        robust=robust,
        stay=rng.random() < 0.5,
        mdns=steady or rng.random() < 0.8,
        may_resume=rng.random() < 0.5,
        matrix=rng.random() < 0.5,
        shape=rng.choice(list(SHAPES)) if len(hosts) > 2 and not steady and rng.random() < 0.25 else "",
        slow_host=rng.choice(hosts) if rng.random() < 0.1 else "",
    )
