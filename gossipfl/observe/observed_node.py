"""A node as it looks from outside. `status`, `ping` and the dashboard all show these."""

from __future__ import annotations

from dataclasses import dataclass

from gossipfl.protocol.records import Member, State

DEAD = "dead"
_NEAR_THE_END = 0.98


@dataclass(frozen=True)
class ObservedNode:
    """A member's row, with how long it has been silent and whether that makes it dead."""

    member: Member
    state: str  # the member's own, or DEAD
    silent_seconds: float

    @property
    def live(self) -> bool:
        return self.state not in (DEAD, State.LEFT.value)

    @property
    def training(self) -> bool:
        return self.state == State.TRAINING.value

    @property
    def ending(self) -> bool:
        """Whether it is near its exit. If it then falls silent, it has probably finished."""
        near = self.member.state is State.FINISHING or self.member.progress >= _NEAR_THE_END
        return near and not self.member.standby

    @property
    def speed(self) -> float:
        """Samples per second. A row keeps the speed of its last steps, however long ago they were."""
        member = self.member
        return member.speed if self.training and not (member.idle or member.stalled or member.paused) else 0.0

    @property
    def loss(self) -> float | None:
        return self.member.metrics.get("loss")

    @property
    def address(self) -> str:
        return f"{self.member.addresses[0]}:{self.member.port}" if self.member.addresses else ""
