import math
import random

import pytest

from gossipfl.protocol.neighbours import MAX_NEIGHBOURS, Partners, neighbours
from tests.protocol.helpers import row

IDS = [f"{random.Random(seed).getrandbits(64):016x}" for seed in range(200)]


def graph(ids):
    return {id: neighbours(id, set(ids) - {id}) for id in ids}


def test_neighbours_are_symmetric_bounded_and_connected_at_every_size():
    for size in range(1, 201):
        links = graph(IDS[:size])
        for id, others in links.items():
            assert id not in others and len(others) <= MAX_NEIGHBOURS
            assert all(id in links[other] for other in others)
        reached, edge = set(), {IDS[0]}
        while edge:
            reached |= edge
            edge = {other for id in edge for other in links[id]} - reached
        assert len(reached) == size


def test_a_newcomer_changes_only_the_links_beside_it():
    before, after = graph(IDS[:50]), graph(IDS[:51])
    assert {id for id in before if before[id] != after[id]} == after[IDS[50]]


def test_partners_are_taken_in_turn():
    partners, members, order = Partners(random.Random(0)), [row(id) for id in "abc"], []
    for now in range(6):
        order.append(partners.least_recent(members, now).id)
        partners.succeeded(order[-1], now)
    assert sorted(order[:3]) == ["a", "b", "c"] and order[3:] == order[:3]
    assert partners.most_recent(members).id == order[-1]
    partners.failed(order[-1], 6)
    assert partners.most_recent(members).id == order[-2]


def test_a_failing_peer_is_left_alone_for_longer_but_never_for_good():
    partners, waits = Partners(random.Random(0)), []
    for _ in range(2000):
        partners.failed("a", 0)
        waits.append(partners.soonest(0))
    assert 0 < waits[0] < waits[-1] < 60
    assert partners.least_recent([row("a")], 0) is None
    assert partners.least_recent([row("a")], waits[-1]) == row("a")


@pytest.mark.parametrize("clear", [lambda p: p.succeeded("a", 0), lambda p: p.keep_only(frozenset("b"))])
def test_failures_are_forgotten_after_a_success_or_with_the_peer(clear):
    partners = Partners(random.Random(0))
    partners.failed("a", 0)
    clear(partners)
    assert (partners.failing("a"), partners.ready("a", 0), partners.soonest(0)) == (False, True, math.inf)
