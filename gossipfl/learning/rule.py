"""What a node asks of a learning rule, and what a rule asks of a model."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol, Sequence

from gossipfl.learning import pace
from gossipfl.learning.influence import with_other_data
from gossipfl.learning.skew import Skew
from gossipfl.learning.tuning import Tuning
from gossipfl.protocol.records import Member
from gossipfl.weights.pull import Gap, Pull

Members = Sequence[Member]


class Model(Protocol):
    """The live model, as far as a rule changes it. Every method is called in the trainer's thread."""

    batch_norms: Sequence[tuple[str, str, float]]  # each layer's mean and variance by name, and its epsilon

    def apply(self, pull: Pull) -> None:
        """Changes the live tensors in place."""

    def apply_to_moments(self, pull: Pull) -> None:
        """Changes Adam's second moments."""

    def extrapolate(self, part: float) -> None:
        """Adds again a part of how the weights have moved since the last call, pulls aside."""

    def end_extrapolation(self) -> None:
        """Forgets where they were, and frees that copy."""

    def update_average(self, part: float) -> None:
        """Moves a running average of the weights a part of the way to where they are now."""

    def end_average(self, load: bool) -> None:
        """Frees that copy, and with `load` first puts it in the weights' place."""

    def learning_rate(self) -> float:
        """Zero if it is not known."""

    def hold_statistics(self) -> bool:
        """Puts BatchNorm layers in evaluation mode. Returns whether any was not."""

    def release_statistics(self) -> None:
        """Undoes `hold_statistics`."""


class Tail(Enum):
    """What a pull means for the running average of the weights."""

    UPDATE = auto()
    KEEP = auto()
    LOAD = auto()
    DROP = auto()


@dataclass(frozen=True)
class MixPlan:
    """What a rule adds to one exchange. It is decided on the event loop."""

    trend: float = 0.0  # the part of our movement that is added again
    data_differs: bool = False  # we train, and so do peers with other data
    skewed: bool = False  # that data draws their models another way
    tail: Tail = Tail.DROP


@dataclass(frozen=True)
class FinishedMix:
    """An exchange whose pull awaits the trainer."""

    pull: Pull
    plan: MixPlan
    moments: Pull | None = None
    progress: float = 0.0
    peer_holds: bool = False  # its BatchNorm layers
    mid_training: bool = False  # a side still trained at the handshake, which both know alike


class Rule(ABC):
    """How a node learns from its peers. `ours` is our row, and `mixing` are those that train with us."""

    def __init__(self, model: Model, tuning: Tuning) -> None:
        self._model, self._tuning = model, tuning
        self._skew = Skew(tuning)

    # On the event loop

    @abstractmethod
    def weight(self, ours: Member, mixing: Members) -> float:
        """Our weight in the fleet's mean."""

    def plan(self, ours: Member, mixing: Members, gain: float) -> MixPlan:
        """`gain` is the trainer's step gain."""
        return MixPlan()

    def moments_every(self, ours: Member, mixing: Members) -> float:
        """After how many exchanges Adam's second moments are due again."""
        return math.inf

    def note_gap(self, peer: str, gap: Gap, steps: int) -> None:
        self._skew.note(peer, gap, steps)

    def skew(self, ours: Member, mixing: Members) -> float:
        others = with_other_data(ours, mixing)
        relays = [member for member in mixing if member.relays]  # they show us the sites behind them
        return self._skew.level([*others, *relays]) if others else 0.0

    def time_share(self, ours: Member, mixing: Members) -> float:
        """The part of the training time that exchanges may cost."""
        return pace.time_share(ours, with_other_data(ours, mixing), self.skew(ours, mixing), self._tuning)

    def max_lead(self, ours: Member, mixing: Members) -> float:
        """The most steps that should pass without a pull."""
        skew = self.skew(ours, mixing)
        return self._tuning.max_lead / skew if skew else math.inf

    @property
    def holding(self) -> bool:
        """Whether BatchNorm layers are held. The trainer's thread decides that."""
        return False

    # In the trainer's thread

    @abstractmethod
    def apply(self, mix: FinishedMix, steps: int) -> None:
        """Adds the pull to the live model. `steps` is the trainer's count."""

    def stepped(self) -> None:
        """Called after each step."""

    def model_replaced(self, *, diverged: bool) -> None:
        """The live model has been overwritten: rolled back if it `diverged`, or else taken from a peer."""

    def training_ended(self) -> None:
        """Leaves the model's layers in the modes that the user gave them."""
