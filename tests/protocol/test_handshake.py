import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gossipfl.node.model.ancestry import Ancestry
from gossipfl.protocol.budget import Budget
from gossipfl.protocol.handshake import Intent, damping, dialler_share, leads, may_move, plan
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import History, Lineage, State
from tests.protocol.helpers import OTHER, result, row, rows

TAKE, MIX, NOTHING = Intent.TAKE, Intent.MIX, Intent.NOTHING
MIRROR = {TAKE: Intent.GIVE, Intent.GIVE: TAKE, MIX: MIX, NOTHING: NOTHING}
FINISHED = {"state": State.FINISHED, "work": 500, "result": result(500, "0a")}
OLD, LATER = History.first("0a"), Lineage("aa", round=9, base="0b")


@settings(max_examples=300)
@given(rows, rows)
def test_of_two_lineages_exactly_one_leads(a, b):
    assert a.lineage == b.lineage or leads(a, b) != leads(b, a)


@settings(max_examples=300)
@given(rows, rows)
def test_both_sides_reach_the_same_decision_and_never_average_different_starts(a, b):
    decision = plan(a, b)
    assert plan(b, a).intent is MIRROR[decision.intent]
    assert bool(decision.reason) == (decision.intent is TAKE)
    if decision.intent is MIX:
        assert (a.layout, a.lineage, a.result, b.result) == (b.layout, b.lineage, None, None)
        assert dialler_share(a, b) + dialler_share(b, a) == pytest.approx(1)


CASES = {
    "equals mix": ({}, {}, MIX, ""),
    "another layout": ({}, {"layout": "2b", "work": 900}, NOTHING, ""),
    "no models yet": ({"layout": ""}, {"layout": ""}, NOTHING, ""),
    "a node that left": ({}, {"state": State.LEFT, "work": 900}, NOTHING, ""),
    "the start id breaks a tie": ({}, {"lineage": OTHER}, TAKE, "different starts"),
    "work beats the start id": ({"lineage": OTHER}, {"work": 1}, TAKE, "different starts"),
    "supplied weights beat work": ({"work": 900}, {"lineage": Lineage("01", True)}, TAKE, "supplied"),
    "--fresh beats all that it saw": (
        {"work": 900, "lineage": Lineage("ff", True), "history": OLD},
        {"lineage": OTHER, "history": OLD.successor("0c")},
        TAKE,
        "--fresh",
    ),
    "and nothing else": (
        {"lineage": OTHER, "history": OLD.successor("0c")},
        {"work": 900, "history": History.first("0d")},
        TAKE,
        "different starts",
    ),
    "a rollback beats work": (
        {"work": 900, "history": OLD},
        {"lineage": LATER, "history": OLD.successor("0c")},
        TAKE,
        "rolled back",
    ),
    "work beats many rounds": ({"work": 300, "lineage": LATER}, {"work": 2000}, TAKE, "further"),
    "the next round beats a few last steps": (
        {"work": 510},
        {"work": 500, "lineage": LATER},
        TAKE,
        "further",
    ),
    "a newcomer of the same seed": ({"state": State.WAITING}, {"work": 50}, TAKE, "far behind"),
    "back after a long absence": ({"work": 100}, {"work": 9000}, TAKE, "far behind"),
    "a healed partition": ({"work": 7000}, {"work": 9000}, MIX, ""),
    "a slow node that keeps mixing": ({"work": 100, "isolated": False}, {"work": 9000}, MIX, ""),
    "the first few steps": ({"work": 1}, {"work": 64}, MIX, ""),
    "a follower": ({"state": State.FOLLOWING}, {}, MIX, ""),
    "two followers": ({"state": State.FOLLOWING}, {"state": State.FOLLOWING}, NOTHING, ""),
    "one that has not begun": ({"state": State.WAITING}, {}, NOTHING, ""),
    "the result spreads": ({"work": 520}, FINISHED, TAKE, "final model"),
    "a result does not end a longer run": ({"work": 900}, FINISHED, NOTHING, ""),
    "a rerun joins the longer run": ({**FINISHED, "state": State.WAITING}, {"work": 900}, TAKE, "trained on"),
    "runaway weights": ({"diverged": True}, {}, TAKE, "run away"),
    "the greater result": (FINISHED, {**FINISHED, "result": result(500, "0b")}, TAKE, "final model"),
    "the same result": (FINISHED, FINISHED, NOTHING, ""),
    "a result is not given up for a draft": (FINISHED, {"lineage": OTHER, "work": 900}, NOTHING, ""),
}


@pytest.mark.parametrize(("ours", "theirs", "intent", "reason"), CASES.values(), ids=list(CASES))
def test_the_joining_rules(ours, theirs, intent, reason):
    decision = plan(row("a", **ours), row("b", **theirs))
    assert decision.intent is intent
    assert reason in decision.reason


def test_the_lighter_node_moves_further_and_a_follower_all_the_way():
    light, heavy, follower = row("a"), row("b", weight=300.0), row("c", state=State.FOLLOWING)
    assert (dialler_share(light, heavy), dialler_share(heavy, light)) == (0.75, 0.25)
    assert (dialler_share(follower, light), dialler_share(light, follower)) == (1, 0)


@given(st.floats(0, 1), st.floats(0.01, 1), st.floats(0.01, 1))
def test_damping_keeps_both_sides_within_their_limits(share, ours, theirs):
    factor = damping(share, ours, theirs)
    assert 0 < factor <= 1 and factor * share <= ours + 1e-9 and factor * (1 - share) <= theirs + 1e-9
    assert damping(share, 1, 1) == 1


def begun(id, history=None, start=None):
    """With --fresh, unless it is given a history."""
    return row(
        id, lineage=Lineage(start or id), history=history or History().successor(id), fresh=not history
    )


def replaced_by(me, *live):
    first = Provenance(me.lineage, me.history)
    ancestry = Ancestry(me.id, first, Budget(me.id, first, lambda _: None, 60))
    ancestry.replace_histories_of(live)
    return [each.id for each in live if ancestry.history.overrules(each.history)]


def test_a_fresh_start_replaces_the_old_histories_that_it_sees_and_no_other_fresh_one():
    b = begun("b")
    took_it = begun("c", b.history, start="b")
    assert replaced_by(begun("a"), b, took_it, begun("d", OLD), begun("e", OLD.successor("0e"))) == ["d", "e"]


def test_a_fresh_start_does_not_replace_what_has_replaced_it():
    a = begun("a")
    assert replaced_by(a, begun("b", a.history.successor("0b"))) == []


@given(rows, rows, st.booleans(), st.booleans())
def test_the_quick_choice_misses_no_move_of_a_whole_model(ours, theirs, we_stray, they_stray):
    ours, theirs = (
        replace(ours, diverged=we_stray),
        replace(theirs, diverged=they_stray, lineage=ours.lineage),
    )
    assert may_move(ours, [theirs]) or plan(ours, theirs).intent not in (Intent.TAKE, Intent.GIVE)
