"""The trend: an outer momentum that wins back the steps a fleet loses by sharing them out.

N nodes on the same data each take 1/N of the steps, and averaging moves the model only as far as one of them
does. So a node adds a part of its own movement again. A part of 1 - 1/N, fed back on itself, makes the model
move N times as far wherever the nodes agree on the direction.

Pulls are left out of that movement. They cancel over the fleet, and a pull that was carried on would
overshoot in a direction that the low-rank bases have since left.
"""

from __future__ import annotations

import math
from typing import Sequence

from gossipfl.protocol.records import Member, State

_STRAIGHT_STEPS = 200


def part_carried(ours: Member, mixing: Sequence[Member], most: float, step_gain: float = 1.0) -> float:
    """The part of a movement that is added again. A slow node counts as a fraction of one.

    A trainer that takes `step_gain` times its usual steps for each sample has that much less to win back.
    The others are taken to make up for their own shares as fully, and so a slower one with a greater gain.
    """
    speeds = [member.speed for member in (ours, *mixing) if member.state is State.TRAINING]
    if ours.state is not State.TRAINING or not any(speeds):
        return 0.0
    total = sum(speeds)
    shares = [speed / total for speed in speeds]
    # From 0, for a gain of 1, to 1 for a gain of 1 / share.
    made_up = min(math.log(step_gain) / -math.log(shares[0]), 1.0) if 0 < shares[0] < 1 else 0.0
    kept = sum(share ** (2 - made_up) for share in shares)
    return min(max(1 - kept, 0.0), most)


def for_interval(part: float, steps: float) -> float:
    """Less after a partition or a slow exchange: a long way is not straight, so it would overshoot."""
    return part * min(_STRAIGHT_STEPS / steps, 1.0)
