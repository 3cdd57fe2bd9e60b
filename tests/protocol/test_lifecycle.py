"""The life cycle as a function: each wait ends by a fact or by its deadline, and says why."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gossipfl.protocol.board import Board
from gossipfl.protocol.lifecycle import advance
from gossipfl.protocol.members import MemberTable
from gossipfl.protocol.phases import Action, Facts, Phase, Settings, Stage
from gossipfl.protocol.records import Lineage, State
from gossipfl.protocol.roster import Roster
from tests.protocol.helpers import OTHER, OURS, result, results, row, rows

RESULT, GREATER = result(500, "0a"), result(600, "0b")


def decide(phase, now, peers=(), me=None, **facts):
    """Follows transitions as the run does, up to the first that holds or has an action."""
    table = MemberTable("5")
    for peer in peers:
        table.merge(peer, 0, now)
    for _ in range(len(Stage)):
        ours = row("5", **{"state": phase.state, **(me or {})})
        roster = Roster(ours, table, now)
        transition = advance(phase, Facts(ours, roster, roster.neighbours(), **facts), now)
        moved = (transition.phase.stage, transition.phase.state) != (phase.stage, phase.state)
        assert transition.reason or not (moved or transition.action)
        if transition.action or not moved:
            return transition
        phase = transition.phase
    raise AssertionError("the life cycle went round in a circle")


def at(stage, state=State.FINISHING, **memory):
    return Phase(stage, state, lineage=OURS, **memory)


@pytest.mark.parametrize(
    ("no_mdns", "contacts_tried", "begins"), [(False, True, 1), (True, False, 5), (True, True, 0)]
)
def test_a_lone_node_trains_once_it_has_listened_and_tried_each_address(no_mdns, contacts_tried, begins):
    facts = {"settings": Settings(no_mdns=no_mdns), "contacts_tried": contacts_tried}
    assert not begins or decide(Phase(), 0, **facts).wake_at == begins
    assert decide(Phase(), begins, **facts).action is Action.TRAIN


def test_wait_for_names_what_is_missing_and_does_not_shut_out_a_node_that_resumes():
    peers, me = [row("1"), row("2", layout="2b")], {"wait_for": 4}
    waiting = decide(Phase(), 9, peers, me)
    assert waiting.reason.detail == "2 more of 4 nodes, not counting node-2 with another model"
    assert decide(Phase(resumed=True), 9, peers, me).action is Action.TRAIN


def test_the_wait_for_the_fleets_model_does_not_count_the_time_that_it_is_on_its_way():
    ahead = [row("1", lineage=OTHER, work=900)]
    phase = decide(Phase(), 2, ahead).phase
    assert phase.stage is Stage.SYNCHRONISING and decide(phase, 3, ahead).wake_at == 22
    assert decide(phase, 99, ahead, transferring=True).wake_at == math.inf
    assert decide(phase, 99, ahead, transfer_seconds=90).wake_at == 112
    assert decide(phase, 112, ahead, transfer_seconds=90).action is Action.TRAIN


def test_a_fresh_start_is_saved_before_any_training():
    saving = decide(Phase(), 2, me={"fresh": True})
    assert saving.action is Action.SAVE and not decide(saving.phase, 3, acting=True).action
    assert decide(saving.phase, 3).action is Action.TRAIN


def test_nothing_but_leaving_happens_while_the_trainer_has_the_turn():
    for stage in set(Stage) - {Stage.TRAINING, Stage.COOLING}:
        assert decide(at(stage), 9e9, trainer_waiting=False).phase == at(stage)
    for stage in Stage:
        assert decide(at(stage), 1, leaving=True, acting=True).phase.stage is Stage.LEFT


def test_a_result_reopens_only_while_the_budget_has_room():
    training, me = at(Stage.TRAINING, State.TRAINING), {"result": RESULT}
    assert decide(training, 1, me=me).action is Action.OPEN_ROUND
    assert decide(training, 1, me=me, budget_spent=True).action is Action.END_TRAINING


def test_heat_pauses_a_node_as_a_follower_except_to_let_it_see_that_the_budget_is_spent():
    hot = {"trainer_waiting": False, "hot": True}
    assert decide(at(Stage.TRAINING, State.TRAINING), 0.5, **hot).wake_at == 1
    paused = decide(at(Stage.TRAINING, State.TRAINING), 5, **hot).phase
    assert (paused.state, paused.paused) == (State.FOLLOWING, True)
    ending = decide(paused, 10, budget_spent=True, **hot)
    assert (ending.phase.paused, ending.wake_at) == (False, 40)
    assert decide(ending.phase, 40, budget_spent=True, **hot).phase.paused
    cooled = decide(paused, 10, trainer_waiting=False).phase
    assert (cooled.state, cooled.paused) == (State.TRAINING, False)


def test_a_node_follows_only_if_others_keep_training_well_past_its_end():
    ended = at(Stage.AWAITING_OTHERS, work_at_end=1000)
    assert decide(ended, 1, [row("1")], fleet_work=1010).wake_at == 2
    assert decide(ended, 1, [row("1")], fleet_work=2000).wake_at == 2  # it has yet to share its own work
    ended = replace(ended, exchanges_at_end=-1)
    behind = decide(ended, 1, [row("1")], fleet_work=2000)
    assert (behind.phase.state, behind.wake_at) == (State.FINISHING, 1.5)
    assert decide(behind.phase, 1.5, [row("1")], fleet_work=2000).phase.state is State.FOLLOWING
    assert (
        decide(behind.phase, 1.5, [row("1", state=State.FINISHING)], fleet_work=2000).phase.state
        is State.FINISHING
    )


@pytest.mark.parametrize(("samples", "action"), [(100, Action.GIVE_UP), (0, Action.FAIL)])
def test_the_wait_for_others_is_named_and_bounded(samples, action):
    facts = {"peers": [row("1")], "me": {"samples": samples}, "settings": Settings(finish_timeout=30)}
    waiting = decide(at(Stage.AWAITING_OTHERS), 3, **facts)
    assert (waiting.reason.detail, waiting.wake_at) == ("node-1", 30)
    assert decide(waiting.phase, 30, **facts).action is action


def test_the_lowest_id_publishes_after_its_closing_exchanges_and_another_only_much_later():
    lower, higher = ([row(id, state=State.FINISHING)] for id in "19")
    closing = at(Stage.CLOSING, exchanges=7)
    assert decide(closing, 1, higher, exchanges=10).wake_at == 20
    assert decide(closing, 1, higher, exchanges=11).action is Action.PUBLISH
    assert decide(closing, 20, higher, exchanges=7).reason.event == "finished without mixing"
    assert decide(closing, 20, lower, exchanges=99).wake_at == 56
    assert decide(closing, 56, lower, exchanges=99).action is Action.PUBLISH
    assert decide(closing, 1, [row("9")], exchanges=99).phase.stage is Stage.AWAITING_OTHERS


def test_the_result_waits_for_a_link_that_owes_closing_exchanges_and_names_it_if_time_runs_out():
    settled, closing = row("9", state=State.FINISHING), at(Stage.CLOSING)
    owing, lower = replace(settled, unsettled=True), row("1", state=State.FINISHING)
    waiting = decide(closing, 500, [owing], exchanges=99)
    assert (waiting.action, waiting.reason.detail) == (None, "node-9")
    assert decide(waiting.phase, 501, [settled], exchanges=99).action is Action.PUBLISH
    assert decide(waiting.phase, 501, [settled, lower], exchanges=99).wake_at == 501 + 56
    late = decide(waiting.phase, Settings().finish_timeout, [owing], exchanges=99)
    assert late.action is Action.PUBLISH and late.reason.level == "warning" and "node-9" in late.reason.detail


def test_a_result_is_stored_evaluated_and_handed_over_before_the_node_exits():
    me, hot = {"result": RESULT}, row("1", state=State.FOLLOWING, board=Board(too_hot=True))
    storing = decide(at(Stage.CLOSING), 1, [hot], me)
    assert (storing.action, storing.reason.event) == (Action.STORE, "peer too hot")
    evaluating = decide(storing.phase, 2, [hot], me)
    assert evaluating.action is Action.EVALUATE
    handing_over = decide(evaluating.phase, 2, [hot], me)
    assert (handing_over.phase.stage, handing_over.wake_at) == (Stage.HANDING_OVER, 58)
    reporting = decide(handing_over.phase, 3, [replace(hot, result=RESULT)], me)
    assert reporting.action is Action.REPORT
    assert decide(reporting.phase, 4, me={"result": GREATER}).action is Action.STORE
    assert decide(reporting.phase, 4, me=me, reported=True).action is Action.EXIT


def test_a_version_is_judged_once_all_scores_are_in_or_else_without_those_that_are_named():
    unjudged = result(500, "0a", votes=0)
    judging, me, peer = (
        at(Stage.JUDGING, State.FINISHED, result=unjudged),
        {"result": unjudged},
        row("1", result=unjudged),
    )
    facts = {"unscored": [peer], "settings": Settings(finish_timeout=30)}
    assert decide(judging, 1, [peer], me).action is Action.JUDGE
    waiting, late = (decide(judging, now, [peer], me, **facts) for now in (3, 30))
    assert (waiting.action, waiting.reason.detail, waiting.wake_at) == (None, "node-1", 30)
    assert (late.action, late.reason.level) == (Action.JUDGE, "warning") and "node-1" in late.reason.detail


def test_wait_for_is_bounded_only_in_a_fleet_that_has_a_version():
    gathering, later = at(Stage.GATHERING, State.WAITING), Lineage("aa", round=2)
    assert not decide(gathering, 9e9, me={"wait_for": 2}).action
    assert decide(gathering, 9, me={"wait_for": 2, "lineage": later}).wake_at == 30
    assert decide(gathering, 30, me={"wait_for": 2, "lineage": later}).action is Action.TRAIN


def test_a_node_that_stays_reads_changed_data_and_opens_a_round_when_it_is_due():
    staying, me = at(Stage.STAYING, State.FINISHED, result=RESULT), {"result": RESULT}
    facts = {"settings": Settings(stay=True, resumable=True), "round_due_at": 60}
    assert decide(staying, 5, me=me, data_changed=True, **facts).action is Action.ENROL
    assert decide(staying, 5, me=me, **facts).wake_at == 60
    assert decide(staying, 60, me=me, **facts).action is Action.OPEN_ROUND


@pytest.mark.parametrize("resumable", [False, True])
def test_a_node_that_stays_stores_a_greater_result_and_trains_again_only_if_it_can(resumable):
    facts = {"settings": Settings(stay=True, resumable=resumable), "reported": True}
    staying = decide(
        at(Stage.REPORTING, State.FINISHED, result=RESULT), 4, me={"result": RESULT}, **facts
    ).phase
    assert staying.stage is Stage.STAYING
    assert decide(staying, 5, me={"result": GREATER}, **facts).action is Action.STORE
    moved_on = decide(staying, 5, [row("1", work=9000)], {"result": RESULT}, **facts)
    assert moved_on.phase.stage is (Stage.SYNCHRONISING if resumable else Stage.STAYING)


@pytest.mark.parametrize(
    ("merges", "standby", "joins"), [(0, True, False), (1, True, True), (0, False, True)]
)
def test_a_node_that_is_about_to_leave_joins_any_round_but_the_next_of_a_fleet_that_stays(
    merges, standby, joins
):
    ahead = [row("1", work=900, standby=standby, lineage=replace(OURS, round=2, merges=merges))]
    reporting = at(Stage.REPORTING, State.FINISHED, result=RESULT)
    after = decide(reporting, 4, ahead, {"result": RESULT}, settings=Settings(resumable=True), reported=True)
    assert after.phase.stage is (Stage.SYNCHRONISING if joins else Stage.DONE)


@given(
    st.builds(
        Phase,
        st.sampled_from(Stage),
        st.sampled_from(State),
        result=results.filter(bool),
        lineage=st.just(OURS),
    ),
    st.floats(0, 5000),
    st.lists(rows, max_size=4),
    results,
    st.fixed_dictionaries(
        dict.fromkeys(("trainer_waiting", "hot", "budget_spent", "transferring"), st.booleans())
    ),
)
def test_from_anywhere_the_life_cycle_comes_to_rest_with_a_deadline_in_the_future(
    phase, now, peers, ours, facts
):
    assert decide(phase, now, peers, {"result": ours}, **facts).wake_at > now
