"""What the page is told, for fleets whose rows are made up."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gossipfl.observe.dashboard import events, history
from gossipfl.observe.dashboard.history import NodeHistory
from gossipfl.observe.dashboard.view import View
from gossipfl.protocol.activity import Activity, Notice
from gossipfl.protocol.board import Board
from gossipfl.protocol.journal import Journal, Point
from gossipfl.protocol.records import Lineage, Result, State
from tests.dashboard.helpers import id_of, row

HOT = Board(celsius=96, too_hot=True)
FINAL = Result(100, "abcdef0123", votes=1, sha256="abcdef0123")
SCORING = Result(200, "bb", sha256="bb")
HELD_BACK = Result(200, "bb", True, 2, FINAL.sha256)
RESTING = {"standby": True, "result": FINAL, "progress": 1.0}
ROUND_2 = {"lineage": Lineage(round=2), "work": 200, "standby": True}


def watch(*looks, seconds=1.0, problems=()):
    view = View("ppe", "")
    for number, rows in enumerate(looks):
        view.update(number * seconds, rows, problems)
    now = len(looks) * seconds
    return {**json.loads(view.overview(now)), "curves": json.loads(view.curves(now))}


def title(*looks, **more):
    return watch(*looks, **more)["verdict"]["title"]


def died_resting(name):
    return replace(row(name, "finished", **RESTING), state="dead")


def beside(**distances):
    return Activity(seconds=100, partners={id_of(name): round(1e6 * d) for name, d in distances.items()})


@pytest.mark.parametrize(
    ("fields", "what"),
    [
        ({"state": "dead", "silent": 12}, "has stopped answering"),
        ({"state": "following", "board": HOT}, "is too hot"),
        ({"layout": "bb"}, "has another model or class list"),
        ({"activity": Activity(idle=45)}, "is not stepping"),
        ({"activity": Activity(quiet=15, failure="with ash: it timed out")}, "is not exchanging"),
        ({"activity": Activity(100, notices=(Notice(90, "rolled back", "", "NaN."),))}, "has diverged"),
        ({"board": Board(memory_bytes=4e9, free_bytes=1e8)}, "is short of memory"),
        ({"loss": 2.3}, "has a high loss"),
        ({"activity": beside(ash=0.6, birch=0.7)}, "is far from the others"),
        ({"activity": Activity(idle=45), "step_seconds": 20}, None),
        ({"activity": Activity(100, quiet=60, notices=(Notice(10, "rolled back", "", "NaN."),))}, None),
        ({"loss": 0.9}, None),
        ({"state": "left"}, None),
    ],
)
def test_the_verdict_names_the_device_and_its_trouble(fields, what):
    sound = [row("ash", loss=0.1, activity=beside(birch=0.01)), row("birch", loss=0.2)]
    assert title([*sound, row("orin", **fields)]) == (f"Training, but orin {what}" if what else "Training")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([], "Looking for nodes"),
        ([row("a", "waiting", wait_for=3)], "Waiting for 2 more nodes"),
        ([row("a", "starting")], "Starting"),
        ([row("a", "following", board=HOT), row("b", "following")], "Not learning: a is too hot"),
        ([row("a", activity=Activity(idle=99))], "Not learning: a is not stepping"),
        ([row("a", set_aside=(id_of("b"),)), row("b")], "Training, but b is set aside"),
        ([row("a"), row("b", layout="bb")], "Training, but a and b are in trouble"),
        ([row("a"), *(row(name, "dead") for name in "bcde")], "Training, but b, c and 2 more are in trouble"),
        ([row("a", "finishing"), row("b", "dead")], "Finishing"),
        ([row("a", "left", result=FINAL), row("b", "dead")], "Finished"),
        ([row("a", "left")], "Stopped"),
        ([row("a", "dead", progress=0.99)], "Ended"),
        ([row("a", "dead")], "No node answers"),
        ([row("a", "finished", result=SCORING)], "Finishing"),
        ([row("a", "finished", result=HELD_BACK)], "Finished, but the new version is held back"),
        (
            [row("a", "following", **ROUND_2, board=HOT), row("b", "left", result=FINAL)],
            "Not learning: a is too hot",
        ),
        ([died_resting("a")], "No node answers"),
        ([row("a", "finished", **RESTING), died_resting("b")], "Finished, but b has stopped answering"),
    ],
)
def test_the_verdict_on_a_whole_fleet(rows, expected):
    assert title(rows) == expected


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([2.3, 2, 1.5, 1, 0.7], "Learning"),
        ([-1, -2, -3], "Learning"),
        ([2.3, 1, 0.3, 0.3, 0.3, 5, 0.3], "Learning"),
        ([2.3, 0.3, 0.3, 0.3, 1.5, 1.6, 1.7, 1.8], "Not learning: the loss is rising"),
        ([2.3] * 3, "Training"),
        ([2.3] * 20, "Training, but the loss is not falling"),
    ],
)
def test_learning_is_claimed_only_of_a_falling_loss(losses, expected):
    looks = [[row("a", loss=loss, progress=0.01 * number)] for number, loss in enumerate(losses)]
    assert title(*looks, seconds=10) == expected


def test_the_time_left_follows_progress_and_starts_over_with_a_new_run():
    looks = [[row("a", loss=0.1, progress=0.5 + 0.01 * number)] for number in range(11)]
    assert watch(*looks)["secondsLeft"] == pytest.approx(40)
    anew = watch(*looks, *[[row("a", loss=2.3, progress=0.0)]] * 6)
    assert anew["secondsLeft"] is None and anew["verdict"]["title"] == "Training"
    grown = [
        [row("a", loss=loss, progress=progress)] for loss, progress in [(2.3, 0), (0.1, 0.5), (0.1, 0.3)]
    ]
    assert title(*grown) == "Learning"
    assert watch([row("a", epochs=0)])["progress"] is None


def test_each_round_is_judged_by_its_own_losses():
    first = [[row("a", loss=loss, progress=0.1)] for loss in (2.3, 0.1, 0.1, 0.1)]
    rest = [row("a", "finished", loss=0.1, **RESTING)]
    second = [[row("a", loss=loss, progress=0.5, **ROUND_2)] for loss in (0.1, 0.1, 0.1, *[1.5] * 5)]
    assert title(*first, rest, *second) == "Learning"
    flat = [[row("a", loss=0.1, progress=0.01 * number, **ROUND_2)] for number in range(20)]
    assert title(*flat, seconds=10) == "Training"


def test_each_version_is_one_event_though_the_node_enrols_again():
    resting, starting = row("a", "finished", **RESTING), row("a", "starting", layout="", epochs=0)
    later = [row("a", "finished", result=result) for result in (SCORING, Result(200, "bb", False, 2, "bb"))]
    told = watch(*([each] for each in (resting, starting, resting, *later)), seconds=60)["events"]
    assert [(event["at"], event["what"]) for event in told[:-1]] == [(240, "finished"), (0, "finished")]


def test_each_event_is_told_once_with_its_reason():
    refusal = Activity(seconds=100, notices=(Notice(100, "peer refused", "", "It has another key."),))
    ash, birch = row("ash"), row("birch")
    looks = [
        [ash, birch],
        [row("ash", activity=refusal), row("birch", activity=refusal)],
        [row("ash", activity=None), row("birch", "dead")],  # as an older release passes it on
        [row("ash", "following", board=HOT, activity=refusal), birch],
        [ash, row("birch", "dead", 9), row("birch", id="0b", activity=Activity())],
        [row("ash", "left"), row("birch", "finished", id="0b", result=FINAL, activity=Activity())],
    ]
    told = watch(*(look for look in looks for _ in range(2)))["events"][::-1]
    assert sorted((event["at"], event["what"], *sorted(event["nodes"])) for event in told) == [
        (-100, "joined", "ash", "birch"),
        (2, "peer refused", "ash", "birch"),
        (4, "lost", "birch"),
        (6, "back", "birch"),
        (6, "too hot", "ash"),
        (8, "cooled", "ash"),
        (8, "restarted", "birch"),
        (10, "finished", "birch"),
        (10, "left", "ash"),
    ]
    assert told[1]["detail"] == "It has another key."


def test_a_restarted_node_is_one_row_and_two_clones_are_two():
    old, new = row("ash", silent=6), row("ash", id="0b", port=1, activity=Activity(seconds=1))
    assert [node["name"] for node in watch([old, new])["nodes"]] == ["ash"]
    clones = watch([row("ash"), row("ash", id="0b", addresses=("10.0.1.1",))])["nodes"]
    assert {node["name"] for node in clones} == {f"ash ({id_of('ash')})", "ash (0b)"}


def test_traffic_is_timed_by_the_senders_clock_and_a_finished_run_stays_shown():
    looks = [[row("ash", activity=Activity(seconds=5 * n, bytes_sent=5000 * n))] for n in range(3)]
    assert watch(*looks)["nodes"][0]["traffic"] == 1000
    ended = watch(*looks, *[[row("ash", "finished", result=FINAL)]] * 20, [])
    assert ended["verdict"]["title"] == "Finished" and len(ended["curves"]["ages"]) <= 4


def test_a_node_with_other_classes_does_not_speak_for_the_fleet_and_its_mismatch_stays_named():
    told = Activity(100, notices=(Notice(99, "layouts differ", "", 'missing there: "vest"'),))
    fleet = [row(name, progress=0.2, work=200) for name in "ab"]
    odd = {"layout": "bb", "progress": 0.9, "work": 900, "lineage": Lineage("ff")}
    seen = watch(
        [*fleet, row("odd", activity=told, **odd)], [*fleet, row("odd", activity=Activity(999), **odd)]
    )
    assert seen["progress"] == 0.2 and seen["troubles"][0]["detail"] == 'missing there: "vest"'
    ours = [row(name, "left", result=FINAL) for name in "ab"]
    theirs = row("odd", "finished", result=Result(900, "cc", votes=1, sha256="cc"), **odd)
    assert watch([*ours, theirs])["verdict"]["detail"] == "2 of 3 hold the final model, abcdef01."


def test_an_exception_is_amber_with_its_reason_and_a_loss_of_nan_is_red():
    failed = row("b", "left", failure="KeyError: 'label'")
    for rows in ([row("a"), failed], [failed], [row("a", "left", result=FINAL), failed]):
        seen = watch(rows)
        assert seen["verdict"]["level"] == "warn" and "b has failed" in seen["verdict"]["title"]
        assert seen["troubles"][0]["detail"] == "KeyError: 'label'"
    good = [[row(name, loss=loss) for name in "ab"] for loss in (2, 1, 0.5)]
    seen = watch(*good, [row(name, activity=Activity(200, loss_invalid=True)) for name in "ab"])
    assert seen["verdict"]["level"] == "bad" and "NaN" in seen["troubles"][0]["what"]


def test_a_stalled_node_has_no_speed_and_every_metric_has_a_curve():
    seen = watch([row("a", speed=50.0, idle=True, metrics={"val_loss": 0.5, "macro_f1": 0.7})])
    assert seen["nodes"][0]["speed"] == 0
    assert seen["curves"]["nodes"]["a"] == {"metric:val_loss": [0.5], "metric:macro_f1": [0.7]}


def test_a_page_opened_late_in_a_converged_run_knows_that_the_loss_fell_and_what_happened():
    view, journal = View("ppe", ""), NodeHistory()
    points = tuple(Point(second, {"loss": loss}) for second, loss in enumerate([2.3, 1.0, 0.1]))
    events = (Notice(5, "rolled back", "", "NaN."), Notice(20, "peer lost", "b"))
    journal.take(Journal("", 1, 3, 2, False, points, events, 100, 100), 0)
    for number in range(20):
        view.update(10 * number, [row("a", loss=0.1, progress=0.5 + number / 50)], [], {id_of("a"): journal})
    seen = json.loads(view.overview(200))
    assert seen["verdict"]["title"] == "Learning"
    assert [(each["what"], each["nodes"]) for each in seen["events"][:2]] == [
        ("lost", ["b"]),
        ("rolled back", ["a"]),
    ]
    assert json.loads(view.curves(200))["nodes"]["a"]["loss"] == [2.3, 1.0, 0.1]


def test_a_long_run_with_endless_newcomers_takes_bounded_room():
    fleet = watch(*([row("ash", loss=n), row(f"n{n}", loss=1.0)] for n in range(700)), seconds=5)
    curves = fleet["curves"]
    assert len(fleet["events"]) == events.MAX_EVENTS and len(curves["nodes"]) == history.MAX_NODES
    assert history.MAX_POINTS / 2 <= len(curves["ages"]) <= history.MAX_POINTS
    drawn = zip(curves["ages"], curves["nodes"]["ash"]["loss"])
    lags = [700 - age / 5 - loss for age, loss in drawn if loss is not None]
    assert len(lags) >= len(curves["ages"]) - 2 and all(
        0 <= round(lag, 6) < 2 * 700 / len(lags) for lag in lags
    )


tallies = st.integers(0, 3) | st.just(2**53)
extremes = st.builds(
    lambda made, dead: replace(made, state="dead") if dead else made,
    st.builds(
        row,
        st.sampled_from("abc"),
        st.sampled_from([state.value for state in State]),
        loss=st.none() | st.floats(-1e300, 1e300),
        progress=st.floats(0, 1e18),
        result=st.sampled_from([None, FINAL]),
        board=st.sampled_from([None, Board(too_hot=True), Board(memory_bytes=0, free_bytes=-1)]),
        activity=st.none() | st.builds(Activity, tallies, tallies, tallies, tallies, tallies, tallies),
    ),
    st.booleans(),
)


@settings(max_examples=30)
@given(st.lists(st.lists(extremes, max_size=3), min_size=1, max_size=4))
def test_any_valid_rows_get_a_verdict(looks):
    assert title(*looks, seconds=4).strip()[-1] != ":"


def test_an_observers_problem_is_shown_at_once_and_becomes_one_event_if_it_lasts():
    brief, lasting = (watch(*[[]] * looks, problems=["It has another key."]) for looks in (1, 50))
    assert brief["verdict"]["detail"] == "It has another key." and brief["events"] == []
    assert [event["detail"] for event in lasting["events"]] == ["It has another key."]
