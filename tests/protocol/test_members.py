from gossipfl.protocol.members import DEAD_SECONDS, FORGET_SECONDS, MemberTable, dead_after
from gossipfl.protocol.messages import MAX_MEMBERS, Sighting
from gossipfl.protocol.records import State
from tests.protocol.helpers import row

B = row("b", counter=5)


def knowing(member=B, age=0.0, now=0.0):
    table = MemberTable("a")
    assert table.merge(member, age, now)
    return table


def test_a_silent_node_is_suspect_then_dead_then_forgotten():
    table = knowing()
    for now, expected in (
        (0, ([B], [], [])),
        (DEAD_SECONDS, ([B], [B], [])),
        (DEAD_SECONDS + 1, ([], [], [B])),
    ):
        table.forget_old(now)
        assert (table.live(now), table.suspect(now), table.dead(now)) == expected
    table.forget_old(FORGET_SECONDS + 1)
    assert table.everyone() == []


def test_only_a_newer_row_revives_a_dead_node():
    table, now = knowing(), 3 * DEAD_SECONDS
    assert not table.merge(B, 0, now) and not table.merge(row("b", counter=4), 0, now)
    assert table.live(now) == []
    assert table.merge(row("b", counter=6), 0, now)
    assert table.live(now) == [row("b", counter=6)]


def test_ages_add_up_along_the_way_whatever_each_clock_says():
    (sighting,) = knowing(age=2, now=-50).sightings(-47)
    assert sighting == Sighting(B, 5)
    table = knowing(sighting.member, sighting.age, now=1e9)
    assert table.live(1e9 + DEAD_SECONDS - 5) == table.dead(1e9 + DEAD_SECONDS - 4) == [B]


def test_a_newer_row_that_came_a_long_way_does_not_age_its_node():
    table = knowing()
    table.merge(row("b", counter=6), age=100, now=1)
    assert table.sightings(1) == [Sighting(row("b", counter=6), 1)]


def test_our_own_row_and_forgotten_ones_are_not_taken_from_gossip():
    table = MemberTable("a")
    assert not table.merge(row("a"), 0, 0) and not table.merge(B, FORGET_SECONDS + 1, 0)
    assert table.everyone() == []


def test_a_node_that_left_is_neither_live_nor_lost():
    table = knowing(row("b", state=State.LEFT))
    assert table.live(0) == table.dead(3 * DEAD_SECONDS) == []
    assert len(table.sightings(0)) == 1


def test_a_full_table_takes_no_newcomer_but_still_takes_news():
    table = knowing()
    for number in range(MAX_MEMBERS + 5):
        table.merge(row(f"{number:04x}"), 0, 0)
    assert len(table.everyone()) == MAX_MEMBERS
    assert table.merge(row("b", counter=6), 0, 0)


def test_a_large_fleet_allows_longer_silences():
    assert dead_after(0) == dead_after(2) == DEAD_SECONDS < dead_after(MAX_MEMBERS)
