"""Seeded schedules hold the invariants, replay exactly, and notice a planted bug."""

import itertools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from gossipfl.node.model.live import LiveModel
from gossipfl.node.model.state import ModelState
from gossipfl.protocol import finish, handshake, suspicion
from gossipfl.protocol.progress import Ledger
from gossipfl.weights import guards
from gossipfl.weights.mixing import Mixer
from gossipfl.weights.pull import Pull
from testbed.simulator.schedule import draw
from testbed.simulator.world import play

SEEDS = 50  # in each of four batches
# Written by the simulator's `--schedules 200 --hashes`. Write it again only if behaviour is to change.
RECORDED = Path(__file__).with_name("result_hashes.txt").read_text().splitlines()
RECORDED_ON = (3, 11)  # asyncio orders its callbacks differently in other versions


@pytest.mark.slow
@pytest.mark.parametrize("batch", [0, *(pytest.param(each, marks=pytest.mark.long) for each in (1, 2, 3))])
def test_the_invariants_hold_and_the_results_are_those_on_record(batch):
    seen = Counter()
    for seed in range(batch * SEEDS, (batch + 1) * SEEDS):
        outcome = play(draw(seed))
        assert not outcome.broken, f"Replay it with: python -m testbed.simulator --seed {seed}"
        if sys.version_info[:2] == RECORDED_ON and not (
            draw(seed).robust or draw(seed).matrix
        ):  # or the BLAS shows
            assert f"{seed} {outcome.results}".strip() == RECORDED[seed].strip()
        seen += outcome.events + outcome.checked
    reached = ("resumed", "rolled back", "peer lost", "pull clipped", "pulls at low rank", "dense pulls")
    reached += ("fleet's mean kept", "pair's mean kept")
    assert all(seen[name] for name in reached) and seen["fleets that had to agree"] > SEEDS / 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", [444, 692, pytest.param(734, marks=pytest.mark.long)])
def test_two_rooms_that_began_from_different_weights_end_on_one_model(seed):
    assert draw(seed).shape == "rooms" and not play(draw(seed)).broken


def seeds(wanted):
    return [seed for seed in range(300) if wanted(draw(seed))]


def kinds(schedule):
    return {fault.kind for fault in schedule.faults}


def test_a_seed_replays_exactly_in_another_process():
    seed, other = seeds(lambda s: len(s.devices) > 2 and {"kill", "partition"} <= kinds(s))[:2]
    digest = play(draw(seed)).digest
    assert digest != play(draw(other)).digest
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    replay = subprocess.run(
        [sys.executable, "-m", "testbed.simulator", "--seed", str(seed)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
    )
    assert f"Trace: {digest}" in replay.stdout and " exchanged " in replay.stdout, replay.stderr


def count_again(ledger, other):
    for counter, each in other.work.items():
        ledger.work[counter] = replace(each, samples=ledger.by(counter) + each.samples)


def lose_every_third_pull(mixer, pull=Mixer.pull, lost=itertools.cycle([0, 0, 1])):  # noqa: B008
    return Pull(0.0) if next(lost) else pull(mixer)


def calm(schedule):
    return schedule.steady and not schedule.robust and len(schedule.devices) == 2


PLANTED = [
    ("no deadlock", finish, "awaited", lambda ours, live: [ours], calm),
    ("no internal error", ModelState, "save", lambda self: 1 / 0, calm),
    ("weights finite", guards, "check", lambda *_: 0.0, lambda s: "diverge" in kinds(s)),
    ("pair's mean kept", handshake, "dialler_share", lambda a, b: 0.9, calm),
    ("fleet's mean kept", Mixer, "pull", lose_every_third_pull, calm),
    ("no work counted twice", Ledger, "merge", count_again, calm),
    (
        "one hash",
        finish,
        "lacking_result",
        lambda ours, live: [],
        lambda s: not (s.stay or s.faults),
    ),
    ("one hash", LiveModel, "load", lambda *_, **__: None, calm),
    ("no honest node set aside", suspicion, "MAX_STRIKES", 0, lambda s: s.robust),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "owner", "attribute", "bug", "wanted"), PLANTED, ids=[p[0] for p in PLANTED]
)
@pytest.mark.slow
@pytest.mark.long
def test_a_planted_bug_is_noticed(monkeypatch, name, owner, attribute, bug, wanted):
    monkeypatch.setattr(owner, attribute, bug)
    monkeypatch.setattr("testbed.simulator.world.MAX_SECONDS", 40.0)
    assert any(name in play(draw(seed)).broken for seed in seeds(wanted)[:8])
