from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gossipfl.protocol.budget import Budget
from gossipfl.protocol.members import DEAD_SECONDS, MemberTable
from gossipfl.protocol.messages import Sighting, Sync, pack, unpack
from gossipfl.protocol.progress import Ledger
from gossipfl.protocol.provenance import Provenance, open_round
from gossipfl.protocol.records import State, Statement
from gossipfl.protocol.roster import Roster
from gossipfl.protocol.work import Contribution
from tests.protocol.helpers import OTHER, OURS, finished, row, trained

PATIENCE = 60.0
small, keys = st.integers(1, 3), st.sampled_from("abcd")
ledgers = st.builds(
    Ledger,
    st.dictionaries(keys, st.builds(Contribution, st.just("n"), st.just("d"), st.just(1), small)),
    st.dictionaries(keys, st.builds(Statement, small, keys, keys, small, small)),
    st.dictionaries(keys, small, max_size=3),
)


def merged(first, *others):
    ledger = first.copy()
    for other in others:
        ledger.merge(other)
    return ledger


@given(ledgers, ledgers, ledgers)
def test_ledgers_merge_alike_in_any_order_and_any_number_of_times(a, b, c):
    assert merged(a, b) == merged(b, a) == merged(a, b, a, b)
    assert merged(merged(a, b), c) == merged(a, merged(b, c))
    assert list(merged(a, b, c, a).parents) == list(merged(c, b, a, c).parents)
    assert merged(a, b).total() == sum(max(a.by(process), b.by(process)) for process in "abcd")


class Node:
    """A budget and a member table, with a row that is kept as a run would keep it."""

    def __init__(self, id, **changes):
        self.me, self.table, self.samples = row(id, **{"epochs": 2.0, **changes}), MemberTable(id), 0
        self.budget = Budget(id, Provenance(self.me.lineage), lambda _: None, PATIENCE)

    @property
    def estimate(self):
        return self.budget.estimate

    def count(self, samples):
        self.samples = samples
        self.budget.count(self.me, samples)

    def adopt(self, provenance):
        self.budget.adopt(provenance)
        self.me = replace(self.me, lineage=provenance.lineage, result=provenance.result)

    def roster(self, now):
        return Roster(self.me, self.table, now)

    def refresh(self, now):
        budget = self.budget
        budget.update(self.me, self.roster(now), now, round_due=False)
        counts = {"trained": budget.our_work, "progress": self.estimate.progress(self.samples)}
        self.me = replace(self.me, counter=self.me.counter + 1, statement=budget.statement, **counts)
        return self.me


def swap(*nodes, now=0.0):
    syncs = [
        unpack(pack(Sync((Sighting(n.refresh(now), 0), *n.table.sightings(now)), n.budget.ledger)))
        for n in nodes
    ]
    for node in nodes:
        for sync in syncs:
            news = [each.member for each in sync.sightings if node.table.merge(each.member, each.age, now)]
            node.budget.hear(node.me, news, sync.sightings[0].member, sync.ledger)
        node.refresh(now)


def test_a_lone_node_is_done_at_exactly_its_epochs():
    a = Node("a", epochs=2.5)
    a.count(50)
    assert a.refresh(0).progress == 0.2
    assert [a.estimate.done(count) for count in (249, 250)] == [False, True]
    assert [a.estimate.progress(count) for count in (125, 999)] == [0.5, 1]


def test_progress_is_everyones_work_over_everyones_data():
    a, b = Node("a"), Node("b", samples=300)
    a.count(100)
    b.count(300)
    swap(a, b)
    swap(a, b)
    assert a.me.progress == b.me.progress == 0.5
    assert (a.estimate.done_at, b.estimate.done_at) == (500, 700)


def test_shared_data_counts_once_and_the_largest_epochs_hold():
    a, b = Node("a", data_id="same"), Node("b", data_id="same", epochs=5.0)
    swap(a, b)
    assert a.estimate.budget == b.estimate.budget == 500


def test_a_death_does_not_change_progress():
    a, b = Node("a"), Node("b")
    b.count(100)
    swap(a, b)
    assert a.refresh(10 * DEAD_SECONDS).progress == 0.25
    assert a.roster(10 * DEAD_SECONDS).peers == []


def test_two_clones_of_one_checkpoint_count_its_work_once():
    stored = trained(Provenance(OURS), f=80)
    a, b = Node("a", data_id="data-f"), Node("b", data_id="data-f")
    for clone in (a, b):
        clone.adopt(stored)
        clone.count(10)
    swap(a, b)
    assert a.me.progress == b.me.progress == 0.5


def test_the_fleet_is_not_done_before_a_newcomers_data_has_had_one_pass():
    a, b = Node("a"), Node("b", samples=10)
    a.count(500)
    swap(a, b)
    assert not a.estimate.done(10**6)
    assert b.estimate.done_at == 10
    b.count(10)
    swap(a, b)
    assert a.estimate.done(500)


def test_a_peer_that_never_trains_delays_the_end_by_the_patience_at_most():
    a, b = Node("a"), Node("b")
    a.count(400)
    for now, done in ((0, False), (PATIENCE - 1, False), (PATIENCE, True)):
        swap(a, b, now=now)
        assert a.estimate.done(400) is done


def test_a_dead_peers_unused_data_does_not_hold_the_fleet():
    a, b = Node("a"), Node("b")
    a.count(400)
    swap(a, b)
    a.refresh(DEAD_SECONDS + 1)
    assert a.estimate.done(400)


def test_work_on_another_layout_or_lineage_does_not_count():
    a, b, c = Node("a"), Node("b", layout="2b"), Node("c", lineage=OTHER)
    b.count(50)
    c.count(50)
    swap(a, b, c)
    assert a.me.progress == 0
    assert a.estimate.budget == 400  # c will take or give a model, and then train with us
    assert a.roster(0).neighbours() == []


def test_taking_another_lineage_drops_our_work_and_goes_on_from_theirs():
    a = Node("a")
    a.count(150)
    a.adopt(trained(Provenance(OTHER), b=90))
    a.count(160)
    me = a.refresh(0)
    assert (a.budget.ledger.total(), me.trained, me.progress) == (100, 10, 0.25)


def test_a_result_ends_the_round_and_the_next_trains_only_the_further_epochs():
    a, model = Node("a", epochs=3.0), finished(trained(Provenance(OURS), a=200), "ab", epochs=2.0)
    for provenance, done_at in ((model, 0), (open_round(model), 100)):
        a.adopt(provenance)
        a.refresh(0)
        assert a.estimate.done_at == done_at


def test_a_corrected_count_replaces_the_wrong_one_on_every_node():
    a, wrong = Node("a"), Node("b", samples=10**6)
    swap(a, wrong)
    assert a.estimate.budget > 10**6
    right = Node("c", device="device-b", data_id="data-b")
    for _ in range(3):
        swap(a, right, now=2 * DEAD_SECONDS)
    assert a.estimate.budget == right.estimate.budget == 400


def test_a_peer_that_takes_no_steps_does_not_keep_a_spent_budget_open():
    a, b = Node("a"), Node("b", idle=True)
    a.count(400)
    swap(a, b)
    assert a.estimate.done(400)


def test_without_epochs_only_the_finish_ends_the_run():
    a = Node("a", epochs=0)
    a.count(10**6)
    assert a.refresh(0).progress == 0 and not a.estimate.done(10**6)
    a.me = replace(a.me, state=State.FINISHED)
    assert a.refresh(0).progress == 1


def test_one_introduction_reveals_the_fleet_and_only_trainers_are_neighbours():
    a, b, c, d = Node("a"), Node("b"), Node("c"), Node("d", state=State.FOLLOWING)
    swap(b, c, d)
    swap(a, b)
    assert sorted(member.id for member in a.roster(0).peers) == ["b", "c", "d"]
    assert sorted(member.id for member in a.roster(0).neighbours()) == ["b", "c"]
