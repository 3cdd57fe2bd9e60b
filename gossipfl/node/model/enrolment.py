"""What a trainer brings to the fleet, and the hooks through which a node asks it about its task."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Optional, Tuple

from gossipfl.adapters.base import Adapter
from gossipfl.learning.tuning import Tuning
from gossipfl.protocol.scores import Figures
from gossipfl.store.model_file import ModelFile
from gossipfl.weights.tensor_bytes import Array, Tensors


@dataclass(frozen=True)
class Evaluation:
    """The live model's scores on this device's held-out samples."""

    figures: Figures
    correct: Array | None = None  # a classifier's, as a bool for each sample. It stays on this device.


@dataclass(frozen=True)
class PeerLayout:
    """The classes and recipe of a live peer whose layout is not ours."""

    node: str
    classes: tuple[str, ...]
    recipe: str
    prevails: bool  # its model is to replace ours. If not, it shares our history or is to take our model.


# Scores the live model. Given the classes of an earlier version, it scores only samples of those classes, and
# chooses only among them, so that the two versions can be compared.
Evaluate = Callable[[Optional[Tuple[str, ...]]], Evaluation]
# The tensors of a model with fewer classes or categories, for our layout. It raises ValueError for any other
# model. It is called in a worker thread, touches no live model, and gives the same result on every device.
Grow = Callable[[ModelFile], Tensors]


@dataclass(frozen=True)
class Enrolment:
    """A trainer's model and data. When either changes its form, the trainer enrols again."""

    adapter: Adapter
    samples: int
    classes: tuple[str, ...] = ()
    recipe: str = ""
    data_id: str | None = None
    epochs: float | None = None
    supplied: bool = False  # the weights are the user's, not random
    resumable: bool = False  # it can train again after it has ended
    max_lead: int | None = None  # `step` waits rather than take more steps without a pull
    waits_for_links: bool = False  # the same, with the limit that the learning rule asks for
    tuning: Tuning | None = field(default_factory=Tuning)  # of the default rule; None for plain averaging
    sample_ids: Array | None = None  # a uint64 hash of each training sample with its label
    evaluate: Evaluate | None = None
    grow: Grow | None = None
    # Whether the trainer would enrol with another layout, given this peer's. It is called on the event loop.
    adapts_to: Callable[[PeerLayout], bool] | None = None
