"""A node's own record of its run, from which any dashboard draws the same curves whenever it is opened."""

from __future__ import annotations

from typing import Dict, Tuple

from msgspec import Meta, Struct
from typing_extensions import Annotated

from gossipfl.protocol.activity import Notice
from gossipfl.protocol.records import MAX_METRICS, Amount, Count, Id, Measure, Text

MAX_POINTS = 240
MAX_EVENTS = 100


class Point(Struct, frozen=True, array_like=True):
    """A node's figures at one moment."""

    second: Count  # of its run, over all its starts
    metrics: Annotated[Dict[Text, Measure], Meta(max_length=MAX_METRICS)]
    distance: Measure = -1  # from its partners, if known
    traffic: Measure = -1  # bytes sent per second, if known


class Journal(Struct, frozen=True):
    """A request repeats the marks of the last answer, which gets it only what has been added since."""

    reader: Id = ""
    edition: Count = 0  # rises when the points are thinned out; the answer then holds them all
    point_count: Count = 0
    event_count: Count = 0
    left: bool = False  # the node is leaving; in a request, the reader has all that it needs
    points: Annotated[Tuple[Point, ...], Meta(max_length=MAX_POINTS)] = ()
    events: Annotated[Tuple[Notice, ...], Meta(max_length=MAX_EVENTS)] = ()
    seconds: Amount = 0  # now, on the clock of the points
    uptime: Amount = 0  # now, on the clock of the events
