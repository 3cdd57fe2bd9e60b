import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gossipfl.errors import PeerError
from gossipfl.node.reports.distance import DistanceMeter
from gossipfl.observe.logs import make_log
from gossipfl.observe.notices import NoticeLog
from gossipfl.protocol import messages
from gossipfl.protocol.activity import MAX_NOTICES, MAX_PARTNERS, MILLION, Activity, Notice
from gossipfl.protocol.messages import Answer
from gossipfl.protocol.records import Member
from gossipfl.weights.pull import Gap


def sent(activity):
    return messages.unpack(messages.pack(Answer(Member("0a", "ash", activity=activity)))).member.activity


def test_a_healthy_nodes_report_after_a_day_is_under_80_bytes():
    partners = {f"{number:08x}": 30_000 for number in range(MAX_PARTNERS)}
    activity = Activity(86_400, 500_000, 10**12, partners=partners)
    assert len(msgspec.msgpack.encode(activity)) < 80 and sent(activity) == activity


def test_a_report_past_its_limits_is_refused_and_a_later_releases_is_read():
    with pytest.raises(PeerError):
        sent(Activity(notices=(Notice(0, "x"),) * (MAX_NOTICES + 1)))
    assert sent([*msgspec.to_builtins(Activity(7)), "a later field"]) == Activity(7)


@given(st.lists(st.text(st.characters(), max_size=5).map(lambda text: text * 99 + "\udcff"), max_size=4))
def test_any_warning_is_logged_and_leaves_a_row_that_peers_accept(texts):
    lines = []
    log = NoticeLog(make_log("warning", "json", lines.append), lambda: 0)
    for text in texts:
        log.warning("refused", peer=text, detail=text)
    log.warning("peer lost", peer="ash")
    assert len(sent(Activity(notices=tuple(log.notices))).notices) == min(len(texts), MAX_NOTICES)
    assert len(lines) == len(texts) + 1


def test_the_meter_gives_the_distance_as_a_share_of_our_size_and_forgets_former_partners():
    meter, gap = (
        DistanceMeter(),
        Gap(seen=0.1, distance=0.5, our_norm=10, direction=np.zeros(1), statistics=np.zeros(0)),
    )
    for peer in "abcdef":
        meter.note(peer, gap)
    assert meter.partners() == dict.fromkeys("cdef", 0.05 * MILLION)
    for _ in range(50):
        meter.note("a", None)
    assert meter.partners() == {"a": None}
