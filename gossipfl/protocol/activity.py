"""What a node tells the dashboard about its exchanges and its troubles. No decision depends on it.

It is part of a member's row, so it travels as a list of whole numbers with no field names: about 70 bytes
for a healthy node. Fields may only be added at the end.
"""

from __future__ import annotations

from typing import Dict, Optional, Tuple

from msgspec import Meta, Struct
from typing_extensions import Annotated

SHORT_ID = 8  # characters
MAX_PARTNERS = 4
MAX_NOTICES = 2
MAX_NAME = 128
MAX_DETAIL = 240
MAX_TALLY = 2**53
MILLION = 10**6

Name = Annotated[str, Meta(max_length=MAX_NAME)]
Detail = Annotated[str, Meta(max_length=MAX_DETAIL)]
Tally = Annotated[int, Meta(ge=0, le=MAX_TALLY)]
ShortId = Annotated[str, Meta(max_length=SHORT_ID)]


class Notice(Struct, frozen=True, array_like=True):
    """A warning from the node's log."""

    at: Tally  # on the clock of `Activity.seconds`
    event: Name
    peer: Name = ""
    detail: Detail = ""


class Activity(Struct, frozen=True, array_like=True):
    """A node's counts and recent warnings."""

    seconds: Tally = 0  # since the process started
    exchanges: Tally = 0
    bytes_sent: Tally = 0
    rollbacks: Tally = 0
    idle: Tally = 0  # seconds for which it should have trained, and has not
    quiet: Tally = 0  # seconds for which it has had someone to exchange with, and has not
    # Its latest partners, each with the distance between their weights in millionths of their size, if known.
    partners: Annotated[Dict[ShortId, Optional[Tally]], Meta(max_length=MAX_PARTNERS)] = {}
    failure: Detail = ""  # why it is quiet, if an attempt has failed
    notices: Annotated[Tuple[Notice, ...], Meta(max_length=MAX_NOTICES)] = ()
    samples: Tally = 0  # trained by the process, in all rounds
    loss_invalid: bool = False  # the last loss that it recorded was NaN or infinite


def clipped(text: str, limit: int) -> str:
    """Peers would refuse our whole row over a text that is too long, and we could not pack a surrogate."""
    text = text.encode(errors="replace").decode()
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
