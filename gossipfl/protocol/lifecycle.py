"""The life cycle of a run, as one pure function. Nothing else changes a node's phase.

`advance` is called again whenever a fact has changed, at `wake_at`, and at once after any transition that
changed the phase or had an action. Its clock stands still while the process is suspended.
"""

from __future__ import annotations

import math
from typing import Callable, Sequence

from msgspec.structs import replace

from gossipfl.protocol import finish
from gossipfl.protocol.handshake import Intent
from gossipfl.protocol.members import dead_after
from gossipfl.protocol.phases import Action, Facts, Phase, Reason, Stage, Transition
from gossipfl.protocol.records import Member, State
from gossipfl.weights.layout import listing

DISCOVERY_SECONDS = 1.0  # for mDNS to reveal a running fleet
REMIND_SECONDS = 60.0  # between two lines about one wait
_FIRST_DIAL_SECONDS = 4.0  # the longest that the first try of an address takes
_STARTER_SECONDS = 30.0  # for a peer that is still reading its data, so that the two begin together
_REGATHER_SECONDS = 30.0  # for --wait-for, in a fleet that has a version already
_FIRST_STEPS_SECONDS = 1.0  # before heat can pause a node, so that its row has a speed and a loss
_ENDING_SECONDS = 30.0  # for a hot node's loop to see that the budget is spent; then it is paused again
_SHARING_SECONDS = 5.0  # for a hot node to share its last steps, which following would overwrite
_BEHIND_SECONDS = 0.5  # before a node follows, for the news that the others have ended too
_QUIET_SECONDS = 2.0  # a shorter wait is not worth a line
_UNDER_WAY = (State.TRAINING, State.FINISHING, State.FOLLOWING)
_ADAPTABLE = (Stage.TRAINING, Stage.AWAITING_OTHERS, Stage.CLOSING, Stage.STAYING)
_WITH_RESULT = (
    *(Stage.STORING, Stage.FETCHING_PARENTS, Stage.EVALUATING, Stage.JUDGING),
    *(Stage.HANDING_OVER, Stage.REPORTING, Stage.STAYING),
)
_DUE = Reason("our data calls for another round")


def advance(phase: Phase, facts: Facts, now: float) -> Transition:
    if facts.leaving and phase.stage is not Stage.LEFT:
        return Transition(_enter(Stage.LEFT, phase, facts, now, State.LEFT), Reason("the node is leaving"))
    our_turn = facts.trainer_waiting or phase.stage in (Stage.TRAINING, Stage.COOLING)
    if facts.acting or not our_turn or phase.stage not in _STAGES:
        return Transition(phase)
    if (facts.layout_outgrown or facts.rereading) and facts.trainer_waiting and phase.stage in _ADAPTABLE:
        reason = Reason("the data has changed" if facts.rereading else "we adapt to a peer's layout")
        return Transition(phase, reason, Action.ENROL)
    if phase.stage in _WITH_RESULT and (facts.me.lineage, facts.me.result) != (phase.lineage, phase.result):
        return _result_changed(phase, facts, now)
    return _STAGES[phase.stage](phase, facts, now)


def discovery_ends(started: float, seconds: float, *, no_mdns: bool, contacts_tried: bool) -> float:
    """When a node has listened for `seconds`, and tried each address that it knows."""
    if not contacts_tried:
        return started + seconds + _FIRST_DIAL_SECONDS
    return started if no_mdns else started + seconds


def missing_nodes(wanted: int, present: int, other_layouts: Sequence[Member] = ()) -> Reason:
    note = f", not counting {_names(other_layouts)} with another model" if other_layouts else ""
    return Reason(f"{wanted - present} more of {wanted} nodes{note}", "waiting for nodes", "info")


# From coming up to the first step


def _discovering(phase: Phase, facts: Facts, now: float) -> Transition:
    ends = discovery_ends(
        facts.started, DISCOVERY_SECONDS, no_mdns=facts.settings.no_mdns, contacts_tried=facts.contacts_tried
    )
    if now < ends and not facts.roster.peers:
        return Transition(phase, wake_at=ends)
    return Transition(_enter(Stage.GATHERING, phase, facts, now), Reason("discovery is over"))


def _gathering(phase: Phase, facts: Facts, now: float) -> Transition:
    me, roster = facts.me, facts.roster
    # --wait-for gathers a fleet. It must not shut a rebooted node out because another has since died.
    rejoining = phase.resumed and any(member.state in _UNDER_WAY for member in roster.peers)
    enough = 1 + len(roster.peers) >= me.wait_for or facts.layout_outgrown
    if enough or (facts.budget_spent if me.result else rejoining):
        return Transition(_enter(Stage.AWAITING_PEERS, phase, facts, now), Reason("enough nodes are here"))
    if now < facts.started + DISCOVERY_SECONDS:
        return Transition(phase, wake_at=facts.started + DISCOVERY_SECONDS)
    other_layouts = [member for member in roster.live if member.layout not in ("", me.layout)]
    reason = missing_nodes(me.wait_for, 1 + len(roster.peers), other_layouts)
    deadline = phase.since + _REGATHER_SECONDS if me.result or me.lineage.round > 1 else math.inf
    if now >= deadline:
        detail = f"{reason.detail} did not come. This round goes on, and their data joins a later one."
        reason = Reason(detail, "nodes absent", "warning")
        return Transition(_enter(Stage.AWAITING_PEERS, phase, facts, now), reason)
    return Transition(phase, reason, wake_at=min(deadline, now + REMIND_SECONDS))


def _awaiting_peers(phase: Phase, facts: Facts, now: float) -> Transition:
    states, deadline = {member.state for member in facts.roster.live}, phase.since + _STARTER_SECONDS
    if State.STARTING in states and State.TRAINING not in states and now < deadline:
        return Transition(phase, wake_at=deadline)
    return Transition(_enter(Stage.COMPARING_LAYOUTS, phase, facts, now), Reason("no peer is about to begin"))


def _comparing_layouts(phase: Phase, facts: Facts, now: float) -> Transition:
    deadline = phase.since + facts.settings.timeout
    if not facts.layouts_compared and now < deadline:
        return Transition(phase, wake_at=deadline)
    return Transition(_enter(Stage.SYNCHRONISING, phase, facts, now), Reason("the layouts are compared"))


def _synchronising(phase: Phase, facts: Facts, now: float) -> Transition:
    me, roster = facts.me, facts.roster
    # Under --wait-for, the node whose weights are chosen does not set off ahead of those that take them.
    takers = roster.planned(me, Intent.GIVE) if me.wait_for > 1 else []
    unsettled = roster.planned(me, Intent.TAKE) or any(m.state is State.WAITING for m in takers)
    deadline = _deadline(phase, facts, facts.settings.timeout)
    if unsettled and now < deadline:
        return Transition(phase, wake_at=deadline)
    if me.result and now >= facts.round_due_at:
        return Transition(_enter(Stage.ASSEMBLING, phase, facts, now), _DUE, Action.OPEN_ROUND)
    reason = Reason("no model came in time" if unsettled else "we hold the fleet's model")
    return Transition(_enter(Stage.ASSEMBLING, phase, facts, now), reason)


def _assembling(phase: Phase, facts: Facts, now: float) -> Transition:
    """A short round would be over before the others had joined it."""
    me, roster, deadline = facts.me, facts.roster, phase.since + _STARTER_SECONDS
    begun = any(member.state is State.TRAINING and not member.result for member in roster.same_lineage)
    opening = me.lineage.round > 1 and not (me.result or begun or facts.layout_outgrown)
    if opening and finish.yet_to_join(me, roster.trusted) and now < deadline:
        return Transition(phase, wake_at=deadline)
    if me.fresh:
        reason = Reason("a fresh start must outlast a crash")
        return Transition(_enter(Stage.SAVING_START, phase, facts, now), reason, Action.SAVE)
    return _begin_training(phase, facts, now)


def _begin_training(phase: Phase, facts: Facts, now: float) -> Transition:
    state, reason = State.TRAINING, Reason("there is work to do")
    if not facts.me.samples:
        state = State.FOLLOWING
        reason = Reason("This node has nothing to train on. It follows the others.", "no samples", "warning")
    return Transition(_enter(Stage.TRAINING, phase, facts, now, state), reason, Action.TRAIN)


# Training


def _training(phase: Phase, facts: Facts, now: float) -> Transition:
    """For TRAINING and COOLING. A paused node is a follower, so that no peer counts on it for mixing."""
    if phase.state is State.TRAINING and facts.me.result and not facts.budget_spent:
        return Transition(phase, _DUE, Action.OPEN_ROUND)
    if facts.trainer_waiting:
        state = State.FINISHING if phase.state is State.TRAINING else phase.state
        return Transition(
            _ended(phase, facts, now, state), Reason("our training has ended"), Action.END_TRAINING
        )

    spent_at = min(phase.spent_at, now) if facts.budget_spent else math.inf
    ending = spent_at <= now < spent_at + _ENDING_SECONDS
    begun = phase.stage is Stage.COOLING or now >= phase.since + _FIRST_STEPS_SECONDS
    ordered = facts.me.pause_ordered
    paused = (ordered or (facts.hot and begun)) and bool(facts.me.samples) and not ending
    if paused and not phase.paused:  # an exchange that is under way lacks our last steps
        phase = replace(phase, ended_at=now, exchanges_at_end=facts.exchanges + bool(facts.neighbours))
    phase = replace(phase, paused=paused, spent_at=spent_at)
    if paused and phase.stage is Stage.TRAINING:
        shared = finish.work_shared(facts.exchanges - phase.exchanges_at_end, len(facts.neighbours))
        if facts.neighbours and not shared and now < phase.ended_at + _SHARING_SECONDS:
            return Transition(phase, wake_at=now + _SHARING_SECONDS / 50)
        return Transition(_enter(Stage.COOLING, phase, facts, now, State.FOLLOWING), Reason("it is paused"))
    if phase.stage is Stage.COOLING and not (facts.hot or ordered):
        return Transition(
            _enter(Stage.TRAINING, phase, facts, now, State.TRAINING), Reason("the pause is over")
        )
    due = (spent_at + _ENDING_SECONDS, phase.since + _FIRST_STEPS_SECONDS)
    return Transition(phase, wake_at=_next_of(due, now) if facts.hot or ordered else math.inf)


# From the last step to a result


def _ended(phase: Phase, facts: Facts, now: float, state: State) -> Phase:
    return replace(
        _enter(Stage.AWAITING_OTHERS, phase, facts, now, state),
        paused=False,
        ended_at=now,
        work_at_end=facts.fleet_work,
        exchanges_at_end=facts.exchanges,
    )


def _more_to_do(facts: Facts) -> bool:
    """New data or a merge has enlarged the budget, and our trainer can take that up."""
    return facts.settings.resumable and bool(facts.me.samples and facts.me.epochs) and not facts.budget_spent


def _awaiting_others(phase: Phase, facts: Facts, now: float) -> Transition:
    me, peers, settings = facts.me, facts.roster.peers, facts.settings
    if me.result:
        return _finished(phase, facts, now)
    if _more_to_do(facts):
        return _begin_training(phase, facts, now)
    if settings.resumable and facts.data_changed and not me.samples:  # it has no part in this round yet
        return Transition(phase, Reason("the data has changed"), Action.ENROL)

    if me.pause_ordered and any(member.held for member in peers):  # a paused fleet uses up no timeout
        resume = Reason("`gossipfl resume`", "paused, and waiting for", "info")
        return Transition(
            replace(phase, ended_at=now, quiet_since=math.inf), resume, wake_at=now + _QUIET_SECONDS
        )
    awaited = training = finish.awaited(me, facts.roster.trusted)
    phase = replace(phase, quiet_since=math.inf if training else min(phase.quiet_since, now))
    cooling_ends = phase.quiet_since + min(finish.COOLING_SECONDS, settings.finish_timeout / 2)
    if not training and now < cooling_ends:
        awaited = finish.cooling(me, peers)
    if not awaited and finish.someone_ended(me, peers):
        return Transition(_enter(Stage.CLOSING, phase, facts, now), Reason("no node trains"))
    deadline = math.inf if settings.watch else phase.ended_at + settings.finish_timeout
    tell_at = phase.ended_at + _QUIET_SECONDS
    if now >= deadline:
        return _give_up(phase, facts, now)

    phase = _note_lag(phase, facts, now)
    follow_at = phase.behind_since + _BEHIND_SECONDS
    if now >= follow_at:
        following = replace(phase, state=State.FOLLOWING, behind_since=math.inf)
        return Transition(following, Reason("the others have trained well past our end"))
    wake_at = _next_of((deadline, cooling_ends, tell_at, follow_at, now + REMIND_SECONDS), now)
    told = awaited and now >= tell_at
    reason = Reason(_names(awaited), "waiting for peers to finish", "info") if told else None
    return Transition(phase, reason, wake_at=wake_at)


def _note_lag(phase: Phase, facts: Facts, now: float) -> Phase:
    # In a large fleet, work from before our end is still being reported for a while.
    late_news = facts.roster.large and now < phase.ended_at + dead_after(facts.roster.rows)
    # The fleet's work falls when our model is replaced.
    work_at_end = facts.fleet_work if late_news else min(phase.work_at_end, facts.fleet_work)
    behind = (
        phase.state is State.FINISHING
        and finish.should_follow(work_at_end, facts.fleet_work)
        and finish.work_shared(facts.exchanges - phase.exchanges_at_end, len(facts.neighbours))
        and any(member.state is State.TRAINING for member in facts.roster.mixing)
    )
    return replace(
        phase, work_at_end=work_at_end, behind_since=min(phase.behind_since, now) if behind else math.inf
    )


def _give_up(phase: Phase, facts: Facts, now: float) -> Transition:
    if not (facts.me.samples or facts.me.work):
        reason = Reason("This node has no samples, and no node trained within --finish-timeout.")
        return Transition(_enter(Stage.DONE, phase, facts, now), reason, Action.FAIL)
    awaited = _names(finish.awaited(facts.me, facts.roster.trusted)) or "a node that trains"
    detail = (
        f"Still awaited: {awaited}. This node leaves with the model as it is now. "
        "Start it again to get the final one, or raise --finish-timeout."
    )
    publishing = _enter(Stage.PUBLISHING, phase, facts, now, State.LEFT)
    return Transition(publishing, Reason(detail, "finish timed out", "warning"), Action.GIVE_UP)


def _closing(phase: Phase, facts: Facts, now: float) -> Transition:
    me, roster = facts.me, facts.roster
    if me.result:
        return _finished(phase, facts, now)
    if _more_to_do(facts) or finish.awaited(me, roster.trusted):
        return Transition(_enter(Stage.AWAITING_OTHERS, phase, facts, now), Reason("a node trains again"))

    unsettled = [member for member in (me, *roster.mixing) if member.unsettled]
    phase = replace(phase, settled_at=math.inf if unsettled else min(phase.settled_at, now))
    limit = phase.since + facts.settings.finish_timeout
    settling = max(min(phase.settled_at, limit) - phase.since, 0)
    # If the publisher is live but cannot be reached, we publish too, and the greater result wins.
    deadline = _deadline(phase, facts, settling + _seconds_for_others(facts))
    partners, exchanges = facts.neighbours if me.mixes else (), facts.exchanges - phase.exchanges
    if not roster.planned(me, Intent.TAKE) and finish.publisher(me, roster.peers).id == me.id:
        mixed = exchanges >= finish.closing_exchanges(
            len(partners), roster.depth(), work_missing=facts.work_missing
        )
        patience = 0 if mixed or unsettled else _seconds_for_mixing(facts)
        deadline = min(deadline, phase.since + settling + patience)
    if now < deadline:
        tell_at = phase.since + _QUIET_SECONDS if unsettled else math.inf
        told = Reason(_names(unsettled), "waiting for closing exchanges", "info") if now >= tell_at else None
        return Transition(phase, told, wake_at=_next_of((deadline, tell_at, now + REMIND_SECONDS), now))
    reason = Reason("it falls to us to publish")
    if partners and not exchanges:
        detail = f"No closing exchange succeeded. The result may lack the work of {_names(partners)}."
        reason = Reason(detail, "finished without mixing", "warning")
    elif unsettled:
        detail = (
            f"--finish-timeout ended the closing exchanges. The result may lack work of {_names(unsettled)}."
        )
        reason = Reason(detail, "finished without mixing", "warning")
    return Transition(_enter(Stage.PUBLISHING, phase, facts, now), reason, Action.PUBLISH)


def _publishing(phase: Phase, facts: Facts, now: float) -> Transition:
    if facts.me.result:
        return _finished(phase, facts, now)
    if phase.state is State.LEFT:
        return _give_up(phase, facts, now)
    return Transition(_enter(Stage.AWAITING_OTHERS, phase, facts, now), Reason("our model was replaced"))


def _finished(phase: Phase, facts: Facts, now: float) -> Transition:
    reason, paused = Reason("there is a result"), [member for member in facts.roster.peers if member.paused]
    if held := [member for member in paused if member.held]:
        reason = Reason(
            f"The fleet has finished while an order paused {_names(held)}.", "peer paused", "warning"
        )
    elif paused:
        detail = f"The fleet has finished while heat still paused {_names(paused)}."
        reason = Reason(detail, "peer too hot", "warning")
    state = State.LEFT if phase.state is State.LEFT else State.FINISHED
    return Transition(_enter(Stage.STORING, phase, facts, now, state), reason, Action.STORE)


# With a result


def _storing(phase: Phase, facts: Facts, now: float) -> Transition:
    return Transition(_enter(Stage.FETCHING_PARENTS, phase, facts, now), Reason("the result is stored"))


def _fetching_parents(phase: Phase, facts: Facts, now: float) -> Transition:
    deadline = phase.since + facts.settings.finish_timeout
    if not (facts.parents_on_hand or phase.state is State.LEFT) and now < deadline:
        return Transition(phase, wake_at=deadline)
    action = None if facts.evaluated else Action.EVALUATE
    return Transition(_enter(Stage.EVALUATING, phase, facts, now), Reason("it can be scored"), action)


def _evaluating(phase: Phase, facts: Facts, now: float) -> Transition:
    return Transition(_enter(Stage.JUDGING, phase, facts, now), Reason("our scores are in"))


def _judging(phase: Phase, facts: Facts, now: float) -> Transition:
    result, unscored = facts.me.result, () if phase.state is State.LEFT else facts.unscored
    assert result
    if result.votes:
        return Transition(_enter(Stage.HANDING_OVER, phase, facts, now), Reason("there is a verdict"))
    if not unscored:
        return Transition(phase, Reason("all scores are in"), Action.JUDGE)
    # Scoring may take long. Taking the version, which comes first, may not.
    scoring = any(each.result and each.result.published == result.published for each in unscored)
    deadline = _deadline(
        phase, facts, facts.settings.finish_timeout if scoring else _seconds_for_others(facts)
    )
    if now >= deadline:
        detail = f"The version is judged without the scores of {_names(unscored)}."
        return Transition(phase, Reason(detail, "scores missing", "warning"), Action.JUDGE)
    tell_at = phase.since + _QUIET_SECONDS
    reason = Reason(_names(unscored), "waiting for scores", "info") if now >= tell_at else None
    return Transition(phase, reason, wake_at=_next_of((deadline, tell_at, now + REMIND_SECONDS), now))


def _handing_over(phase: Phase, facts: Facts, now: float) -> Transition:
    """A node that stays hands the result over whenever it is asked, so it waits only to name who agrees."""
    roster = facts.roster
    owed = (member for member in roster.live if not (member.id in roster.excluded and member.result))
    deadline = _deadline(phase, facts, _seconds_for_others(facts))
    lacking = not (facts.reported and facts.settings.stay) and any(finish.lacking_result(facts.me, owed))
    if lacking and now < deadline:
        return Transition(phase, wake_at=deadline)
    reason = Reason("some nodes did not take the result in time" if lacking else "the live nodes hold it")
    return Transition(_enter(Stage.REPORTING, phase, facts, now), reason, Action.REPORT)


def _reporting(phase: Phase, facts: Facts, now: float) -> Transition:
    if phase.state is State.FINISHED and facts.settings.stay:
        detail = "Serving the current version, until there is more to train. Ctrl-C ends this."
        return Transition(_enter(Stage.STAYING, phase, facts, now), Reason(detail, "staying", "info"))
    if phase.state is State.FINISHED and facts.settings.resumable and now >= facts.round_due_at:
        return _restart(phase, facts, now, _DUE)
    if phase.state is State.FINISHED and facts.settings.resumable and _next_round_begun(facts):
        return _restart(phase, facts, now, Reason("a peer has opened a round from our result"))
    return Transition(_enter(Stage.DONE, phase, facts, now), Reason("the result is reported"), Action.EXIT)


def _next_round_begun(facts: Facts) -> bool:
    """By a merge, or by a node that will leave too. A fleet that stays opens round after round."""
    peers = [member for member in facts.roster.peers if member.lineage.merges or not member.standby]
    return finish.training_again(facts.me, peers)


def _staying(phase: Phase, facts: Facts, now: float) -> Transition:
    if not facts.settings.stay:
        return Transition(_enter(Stage.DONE, phase, facts, now), Reason("the trainer is done"), Action.EXIT)
    if not facts.settings.resumable:
        return Transition(phase)
    if facts.data_changed:
        return Transition(phase, Reason("the data has changed"), Action.ENROL)
    if finish.training_again(facts.me, facts.roster.peers):
        return _restart(phase, facts, now, Reason("the fleet trains again"))
    if now >= facts.round_due_at:
        return _restart(phase, facts, now, _DUE)
    return Transition(phase, wake_at=facts.round_due_at)


def _result_changed(phase: Phase, facts: Facts, now: float) -> Transition:
    if facts.me.result:
        return Transition(_enter(Stage.STORING, phase, facts, now), Reason("the result is new"), Action.STORE)
    reason = Reason("two histories have merged")
    if facts.settings.resumable:
        return _restart(phase, facts, now, reason)
    return Transition(_ended(phase, facts, now, State.FINISHING), reason)


def _restart(phase: Phase, facts: Facts, now: float, reason: Reason) -> Transition:
    return Transition(_enter(Stage.COMPARING_LAYOUTS, phase, facts, now, State.WAITING), reason)


_STAGES: dict[Stage, Callable[[Phase, Facts, float], Transition]] = {
    Stage.DISCOVERING: _discovering,
    Stage.GATHERING: _gathering,
    Stage.AWAITING_PEERS: _awaiting_peers,
    Stage.SYNCHRONISING: _synchronising,
    Stage.COMPARING_LAYOUTS: _comparing_layouts,
    Stage.ASSEMBLING: _assembling,
    Stage.SAVING_START: _begin_training,
    Stage.TRAINING: _training,
    Stage.COOLING: _training,
    Stage.AWAITING_OTHERS: _awaiting_others,
    Stage.CLOSING: _closing,
    Stage.PUBLISHING: _publishing,
    Stage.STORING: _storing,
    Stage.FETCHING_PARENTS: _fetching_parents,
    Stage.EVALUATING: _evaluating,
    Stage.JUDGING: _judging,
    Stage.HANDING_OVER: _handing_over,
    Stage.REPORTING: _reporting,
    Stage.STAYING: _staying,
}


def _enter(stage: Stage, phase: Phase, facts: Facts, now: float, state: State | None = None) -> Phase:
    return replace(
        phase,
        stage=stage,
        state=state or phase.state,
        since=now,
        exchanges=facts.exchanges,
        transfer_seconds=facts.transfer_seconds,
        result=facts.me.result if stage is Stage.STORING else phase.result,
        lineage=facts.me.lineage if stage is Stage.STORING else phase.lineage,
        quiet_since=math.inf,
        behind_since=math.inf,
    )


def _deadline(phase: Phase, facts: Facts, seconds: float) -> float:
    """`seconds` into the stage, not counting those spent moving a whole model."""
    if facts.transferring:
        return math.inf
    return phase.since + seconds + facts.transfer_seconds - phase.transfer_seconds


def _next_of(times: Sequence[float], now: float) -> float:
    return min((time for time in times if time > now), default=math.inf)


def _seconds_for_mixing(facts: Facts) -> float:
    """However slow the link, there is time for an exchange with each neighbour."""
    return facts.settings.timeout + (len(facts.neighbours) + 1) * facts.exchange_seconds


def _seconds_for_others(facts: Facts) -> float:
    return 2 * (_seconds_for_mixing(facts) + dead_after(facts.roster.rows))


def _names(members: Sequence[Member]) -> str:
    return listing(sorted(member.node for member in members), quoted=False)
