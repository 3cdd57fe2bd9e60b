import io
from unittest import mock

from msgspec.structs import replace
from rich.console import Console

from gossipfl.cli import printing
from gossipfl.cli.status_view import frame
from gossipfl.observe.observed_node import ObservedNode
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.board import Board
from gossipfl.protocol.records import Member
from gossipfl.protocol.scores import DeviceScore, Figures
from gossipfl.protocol.versions import Version
from gossipfl.remote.observer import FleetStatus
from gossipfl.remote.versions import Standing

ORIN = Board("Jetson Orin Nano", "MAXN_SUPER", 71.4, 9.84, 0.93, 7.6e9, 2.1e9)


def seen(name, state="training", board=None):
    metrics = {"loss": 0.25, "accuracy": 0.9}
    row = Member("ab", name, 1, ("192.168.10.123",), 7470, samples=15000, epochs=5, speed=1234, progress=0.42)
    return ObservedNode(replace(row, metrics=metrics, board=board), state, 0.0)


def shown(*nodes, answered=True, width=120, **versions):
    console = Console(file=io.StringIO(), width=width)
    with mock.patch.object(printing, "console", lambda: console):
        console.print(frame(NodeOptions(), FleetStatus(list(nodes), [], answered), Standing(**versions)))
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_a_board_shows_its_health_and_what_is_wrong_comes_first():
    hot = Board("Jetson Nano", celsius=93, too_hot=True)
    lines = shown(
        seen("orin", board=ORIN), seen("nano", "following", hot), seen("pc"), seen("old", "dead", hot)
    )
    assert lines[0].endswith('Fleet "default": 3 nodes up, 42% done')
    assert lines[1:3] == ["Dead: old", "Too hot: nano"]
    assert "orin training 192.168.10.123:7470 42% 15,000 1,234 0.250 90.0%" in lines
    assert "nano too hot 192.168.10.123:7470 42% 15,000 0.250 90.0%" in lines
    assert "orin Jetson Orin Nano MAXN_SUPER 71 C 9.8 W 93% 2.1 GB of 7.6 GB" in lines
    assert "nano Jetson Nano 93 C" in lines and sum(line.startswith("pc ") for line in lines) == 1


def test_a_narrow_terminal_loses_a_column_rather_than_wrap_its_rows():
    lines = shown(seen("jetson-orin-nano-2", board=ORIN), width=80)
    assert "jetson-orin-nano-2 training 42% 15,000 1,234 0.250 90.0%" in lines
    assert "jetson-orin-nano-2 MAXN_SUPER 71 C 9.8 W 93% 2.1 GB of 7.6 GB" in lines


def test_a_node_that_is_starting_is_not_said_to_have_no_samples():
    starting, empty = Member("ab", "new"), Member("cd", "empty", layout="aa")
    assert shown(ObservedNode(starting, "starting", 0), ObservedNode(empty, "following", 0))[-2:] == [
        "new starting",
        "empty following 0",
    ]


def test_a_fleet_of_plain_machines_has_no_table_of_boards():
    assert not any("Board" in line for line in shown(seen("pc")))


def test_a_peers_words_stay_text():
    text = "\n".join(shown(seen("[b]\x1b[2J", "dead", Board("[red]a\nb", ":smile:"))))
    assert text.count(r"[b]\x1b[2J") == 3 and r"[red]a\nb :smile:" in text


def test_a_stalled_trainer_is_named_first():
    stalled = ObservedNode(replace(seen("orin").member, stalled=True, version=4), "training", 0)
    lines = shown(stalled)
    assert lines[1] == "Stalled: orin" and lines[-1].startswith("orin stalled 192.168.10.123:7470 4 42%")


def test_the_scores_of_a_large_fleet_take_a_few_lines_with_the_weakest_first():
    scores = {
        f"{n}": DeviceScore(f"[b]\x1b{n}", Figures({"accuracy": n / 100}, 100, {f"c{n}": (100, 100, n)}), 100)
        for n in range(99, 0, -1)
    }
    held = Version(5, "cd", worse="Its accuracy fell.")
    lines = shown(width=400, current=Version(4, "ab", scores=scores), held_back=held)[1:-1]
    assert lines[:3] == [
        "Version 4 is current (sha256 ab)",
        "Fleet accuracy 50.0%, on 9,900 held-out samples",
        "Baseline accuracy 1.0%, macro-F1 0.000202, by always guessing the commonest class",
    ]
    assert lines[3].startswith(r"Devices accuracy: [b]\x1b1 1.0%, [b]\x1b2 2.0%")
    assert lines[4].startswith("Classes recall: c1 1.0%, ") and lines[4].endswith("87 that are no worse")
    assert lines[5:] == ["Warning Version 5 is held back. Its accuracy fell."]


def test_a_silent_fleet_gets_advice():
    assert "--peer HOST" in " ".join(shown(answered=False))
