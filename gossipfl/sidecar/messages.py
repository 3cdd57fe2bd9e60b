"""What a trainer may say to its sidecar. The types carry the limits that are checked where it enters.

A trainer opens with `hello`, and then sends a `report` after its steps and at least once a second. It answers
each `read` with `reading` at once, and with `state` when the copy is made, and `evaluate` with `scores`.

The sidecar sends `status` at least once a second. Its other messages are commands, which the trainer carries
out in order: `read`, `pull`, `load`, `load_optimizer`, `load_local`, `after_version`, `hold`, `release`,
`standing`, `say`, `ready`, `evaluate`, `round`, and last `end` or `error`. A client that `multiplies` gets
`mix`, `mix_moments`, `extrapolate`, `end_extrapolation`, `update_average` and `end_average` in place of
`pull`. Both sides pass over kinds and fields that they do not know,
so `ready` lists the `FEATURES` that came after the first release.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict, Optional, Tuple, TypeVar

import msgspec
from typing_extensions import Annotated

from gossipfl.adapters.portable.arguments import MAX_SAMPLES
from gossipfl.protocol.records import MAX_METRICS, Amount, Count, Text
from gossipfl.sidecar.wire import Message, WireError
from gossipfl.weights.layout import TensorSpec

FEATURES = ("evaluate", "next_round", "max_lead", "sharing")
T = TypeVar("T")
Recorded = Annotated[Dict[Text, Tuple[Count, float]], msgspec.Meta(max_length=MAX_METRICS)]


@dataclass(frozen=True)
class ModelDescription:
    """The trainer's model, without its values."""

    tensors: Tuple[TensorSpec, ...]
    skipped: Tuple[str, ...] = ()  # entries of a state dict that are not dense tensors
    batch_norms: Tuple[Tuple[str, str, float], ...] = ()  # each layer's mean, variance and epsilon
    on_cpu: bool = False  # False also where it is not known
    multiplies: bool = False  # it knows the commands of the low-rank exchange
    has_moments: bool = False
    base: Tuple[Tuple[str, str], ...] = ()  # the name and hash of each frozen tensor that is left out
    has_local: bool = False  # private tensors, or objects in `state=`


@dataclass(frozen=True)
class Hello:
    """The arguments of `join`. Those of any type are checked as `gossipfl.join` checks them."""

    model: ModelDescription
    samples: Any
    classes: Tuple[str, ...] = ()
    data_id: Optional[str] = None
    epochs: Any = None
    pretrained: bool = False
    evaluates: bool = False
    max_lead: Any = None
    options: Dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RoundRequest:
    """A call of `next_round`. It is in each report until the sidecar has answered it with `round`."""

    id: Count
    samples: Optional[Annotated[int, msgspec.Meta(ge=0, le=MAX_SAMPLES)]] = None
    data_id: Optional[str] = None
    timeout: Optional[Annotated[float, msgspec.Meta(ge=0)]] = None


@dataclass(frozen=True)
class TrainerScores:
    """What the trainer's `evaluate` has returned."""

    metrics: Dict[str, float]
    samples: Count = 0


@dataclass(frozen=True)
class Report:
    """Running totals, since the trainer joined."""

    steps: Count = 0
    samples: Count = 0
    rate: float = 0.0  # of learning
    resets: Count = 0  # steps in a row that found held BatchNorm layers back in training mode
    cpu_seconds: Amount = 0.0  # spent on our commands
    figures: Recorded = field(default_factory=dict)  # from `record`: each one's count and its latest value
    ending: str = ""  # "finish" after the last step, or "leave" after an exception
    round: Optional[RoundRequest] = None


@dataclass(frozen=True)
class StateHeader:
    """The fields of `reading`, and of `state`, with `model/*`, `optimizer/*`, `local/*` and `standing`."""

    id: int
    outline: str = ""
    local_outline: str = ""
    samples: Count = 0
    frozen: Tuple[str, ...] = ()
    under_way: bool = False  # it has begun to train, under an earlier sidecar


def fields_of(message: Message, kind: type[T]) -> T:
    try:
        return msgspec.convert(message.fields, kind)
    except msgspec.ValidationError as error:
        raise WireError(f"its {message.kind[:20]} is not valid ({error!s:.200})") from None
