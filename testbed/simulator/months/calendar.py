"""What happens to a fleet from day to day, drawn from a seed."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any

_EVENTS = (
    *["add data"] * 4,
    *["replace data", "bad labels", "off", "partition", "rollback"] * 2,
    *("new class", "kill", "power cut", "clone", "wipe", "old trial", "fresh"),
)
_ORDERS = ("pause", "pause one", "resume", "train", "train", "train fresh")


@dataclass(frozen=True)
class Event:
    kind: str
    hosts: tuple[str, ...]  # the first is the one it befalls, or all are one side of a partition
    days: int  # that it lasts
    choice: float  # from 0 to 1: which version, how much data, and the like


@dataclass(frozen=True)
class Day:
    events: tuple[Event, ...]
    seconds: float | None  # until the next day; None is for as long as the fleet takes


@dataclass(frozen=True)
class Calendar:
    seed: int
    hosts: tuple[str, ...]
    daily: tuple[str, ...]  # the hosts that do not watch, and are started anew each day
    days: tuple[Day, ...]
    one_start: bool
    scored: bool
    keep_versions: int
    exact_rounds: int
    delay: float
    loss: float
    large_fleet: bool
    device_keys: bool = False
    orders: tuple[tuple[Event, ...], ...] = ()  # by day; each is given to one host, whichever side it is on


def draw(seed: int) -> Calendar:
    rng = random.Random(f"months {seed}")
    hosts = tuple(f"n{index}" for index in range(rng.choice((2, 2, 2, 3, 3, 3, 4))))

    def event() -> Event:
        kind, order = rng.choice(_EVENTS), rng.sample(hosts, len(hosts))
        count = rng.randint(1, len(hosts) - 1) if kind == "partition" else 1
        involved = order if kind == "add data" and rng.random() < 0.6 else order[:count]
        return Event(kind, tuple(involved), rng.randint(1, 4), rng.random())

    days = [
        Day(
            tuple(
                event() for _ in range(rng.choice((1, 1, 2, 2, 3)) if number or rng.random() < 0.15 else 0)
            ),
            rng.uniform(0.5, 6) if rng.random() < 0.25 else None,
        )
        for number in range(rng.choice((3, 3, 4, 4, 5, 6)) if seed % 100 else 40)
    ]
    return Calendar(
        seed,
        hosts,
        daily=tuple(host for host in hosts if rng.random() < 0.1),
        days=tuple(days),
        one_start=rng.random() < 0.7,
        scored=rng.random() < 0.75,
        keep_versions=rng.choice((2, 10)),
        exact_rounds=rng.choice((2, 32)),
        delay=rng.choice((0.01, 0.03, 0.1)),
        loss=rng.choice((0, 0, 0.02, 0.1)),
        large_fleet=rng.random() < 0.1,
        **_draw_orders(seed, hosts, days),
    )


def _draw_orders(seed: int, hosts: tuple[str, ...], days: list[Day]) -> dict[str, Any]:
    """One calendar in four has orders, and on every day with a partition."""
    rng = random.Random(f"orders {seed}")
    if seed % 4 != 1:
        return {}

    def orders(day: Day) -> tuple[Event, ...]:
        count = rng.choice((0, 1, 2)) + any(event.kind == "partition" for event in day.events)
        return tuple(
            Event(rng.choice(_ORDERS), tuple(rng.sample(hosts, 2)), 1, rng.random()) for _ in range(count)
        )

    fresh = any(event.kind == "fresh" for day in days for event in day.events)  # that needs the fleet key
    return {"orders": tuple(map(orders, days)), "device_keys": not fresh and rng.random() < 0.7}
