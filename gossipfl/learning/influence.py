"""A node's weight in the fleet's mean."""

from __future__ import annotations

import statistics
from typing import Sequence

from gossipfl.learning.tuning import Tuning
from gossipfl.protocol.records import Member, State


def with_other_data(ours: Member, mixing: Sequence[Member]) -> list[Member]:
    return [member for member in mixing if member.samples and member.data_id != ours.data_id]


def data_differs(ours: Member, mixing: Sequence[Member]) -> bool:
    """Whether we train, beside nodes that hold other data."""
    return ours.state is State.TRAINING and bool(with_other_data(ours, mixing))


def mixing_weight(ours: Member, mixing: Sequence[Member], tuning: Tuning) -> float:
    """Our sample count: shared by speed among nodes with the same data, and capped if we outrun the rest."""
    weight = float(ours.samples)
    same_data = [member for member in mixing if member.data_id == ours.data_id]
    if same_data:
        speeds = [member.speed for member in (ours, *same_data)]
        weight *= ours.speed / sum(speeds) if all(speeds) else 1 / len(speeds)
    other_speeds = [member.speed for member in with_other_data(ours, mixing) if member.speed]
    if other_speeds and ours.speed:
        weight *= min(1.0, tuning.max_speed_lead * statistics.median(other_speeds) / ours.speed)
    return weight


def relay_weight(mixing: Sequence[Member]) -> float:
    """For a hub without data. More carries work between its sides sooner, and dilutes every step."""
    weights = [member.weight for member in mixing if member.samples]
    return statistics.median(weights) / 2 if weights else 0.0
