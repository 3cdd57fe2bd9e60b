"""What an observer makes of the rows that it hears, and whom it asks for the model."""

from gossipfl.observe.dashboard.rows import by_name
from gossipfl.protocol.members import DEAD_SECONDS, FORGET_SECONDS
from gossipfl.protocol.messages import Catalogue, Sighting
from gossipfl.protocol.records import Lineage, State
from gossipfl.protocol.scores import DeviceScore
from gossipfl.protocol.sources import sources
from gossipfl.protocol.versions import Version
from gossipfl.remote.observer import MemberCache
from gossipfl.remote.versions import FleetVersions
from tests.protocol.helpers import result, row


def states(sightings, now):
    return [(seen.member.id, seen.state) for seen in sightings.current(now)]


def test_a_row_ages_though_it_is_heard_again_and_is_forgotten_at_last():
    sightings, rows = MemberCache(), [Sighting(row("a"), 0), Sighting(row("b", state=State.LEFT), 0)]
    sightings.update(rows, 0)
    assert states(sightings, 1) == [("a", "training"), ("b", "left")]
    sightings.update(rows, DEAD_SECONDS)
    assert states(sightings, DEAD_SECONDS + 1) == [("a", "dead"), ("b", "left")]
    assert states(sightings, FORGET_SECONDS + 1) == []


def test_a_restart_hides_the_earlier_process_but_two_nodes_of_one_name_both_show():
    sightings, place = MemberCache(), {"node": "orin", "addresses": ("127.0.0.1",)}
    ports_and_ages = {"a": (7470, 3), "b": (7470, 1), "c": (7471, 0)}
    sightings.update(
        [Sighting(row(id, port=port, **place), age) for id, (port, age) in ports_and_ages.items()], 0
    )
    assert states(sightings, 0) == [("b", "training"), ("c", "training")]


def test_a_device_shows_once_under_its_latest_name_and_two_of_one_name_both_show_when_they_have_left():
    here = {"addresses": ("10.0.0.1",), "state": State.LEFT}
    rows = [
        row("a", node="host-a", device="1", port=1, **here),
        row("b", node="orin-1", device="1", port=1, addresses=("10.0.0.2",)),
        row("c", node="twin", port=2, **here),
        row("d", node="twin", port=3, **here),
    ]
    sightings = MemberCache()
    sightings.update([Sighting(each, 2 - at / 2) for at, each in enumerate(rows)], 0)
    assert states(sightings, 0) == [("b", "training"), ("c", "left"), ("d", "left")]
    assert list(by_name(sightings.current(0))) == ["orin-1", "twin (c)", "twin (d)"]


def test_a_record_with_more_scores_stands_unless_it_is_one_devices_word_against_the_others():
    def scored(*answers):
        def catalogue(id, names):
            scores = {name: DeviceScore(name, signature=id.encode()) for name in names}
            return Catalogue((Version(1, "ab", scores=scores),))

        given = [(row(id, device_key=device), catalogue(id, names)) for id, device, names in answers]
        return "".join(FleetVersions(given, []).merged().versions[0].scores)

    assert scored(("a", False, "a"), ("b", False, "a"), ("c", False, "ac")) == "ac"
    assert scored(("a", True, ""), ("b", True, ""), ("c", True, "ac")) == "ac"
    assert scored(("c", True, "xyz"), ("a", True, "ab"), ("b", True, "ab")) == "ab"
    assert scored(("c", True, "xyz"), ("a", False, "ab")) == "ab"


def asked(*members):
    return [member.id for member in sources(members)]


def test_the_node_that_is_furthest_on_is_asked_first_and_a_doubtful_one_not_at_all():
    doubtful = [
        row("c", work=99, diverged=True),
        row("d", work=99),
        row("e", work=99, layout="2b"),
        row("f", layout=""),
    ]
    assert asked(row("a", work=5, set_aside=("d",)), row("b", work=7), *doubtful) == ["b", "a"]


def test_the_result_is_the_fleets_model_until_the_next_round_trains():
    finished = row("a", work=7, state=State.FINISHED, result=result(7, "0a"))
    assert asked(finished, row("b", work=7, state=State.FOLLOWING)) == ["a"]
    assert asked(finished, row("b", work=7, lineage=Lineage("aa", round=2))) == ["b"]
