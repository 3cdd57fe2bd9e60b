"""A node as it looks from outside. `status`, `ping` and the dashboard all show these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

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

    def listens_like(self, other: ObservedNode) -> bool:
        """If so, at most one of the two processes still runs."""
        return (self.member.addresses, self.member.port) == (other.member.addresses, other.member.port)


def by_device(rows: Sequence[ObservedNode]) -> list[list[ObservedNode]]:
    """The rows of each state folder, in their order: names and addresses change, and can be shared.

    A node names its folder only once it has a model. Until then, and after a wipe, its place tells.
    """
    latest_first = sorted((row for row in rows if row.member.device), key=lambda row: row.silent_seconds)
    on_machine: dict[object, str] = {}
    at_port: dict[object, str] = {}
    for member in (row.member for row in latest_first):
        on_machine.setdefault((member.node, member.addresses), member.device)
        at_port.setdefault((member.node, member.addresses, member.port), member.device)
    devices: dict[object, list[ObservedNode]] = {}
    for row in rows:
        machine = row.member.node, row.member.addresses
        folder = at_port.get((*machine, row.member.port)) or on_machine.get(machine)
        devices.setdefault(folder or machine, []).append(row)
    return list(devices.values())
