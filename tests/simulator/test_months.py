"""Seeded months hold the invariants, and notice a planted bug."""

import dataclasses
from collections import Counter

import pytest
from msgspec.structs import replace

from gossipfl.node.model import adoption
from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.model.rounds import Rounds
from gossipfl.node.model.saving import Saver
from gossipfl.protocol import coverage, meeting
from gossipfl.protocol.work import Work
from gossipfl.store.versions import VersionStore
from testbed.simulator.months.calendar import draw
from testbed.simulator.months.world import play

SEEDS = range(1, 21)


@pytest.mark.slow
def test_the_invariants_hold():
    seen = Counter()
    for seed in SEEDS:
        outcome = play(draw(seed))
        assert not outcome.broken, f"Replay it with: python -m testbed.simulator months --seed {seed}"
        seen += outcome.events + outcome.checked
    reached = (
        "models merged",
        "version held back",
        "version restored",
        "version removed",
        "model grown",
        "order during a partition",
        "order obeyed",
    )
    assert all(seen[name] for name in (*reached, "state folder copied", "a rollback or a fresh start stands"))


# Each has a rare order of events that once broke an invariant.
RARE = {
    "a pull lands during a rollback": 470,
    "a pull lands during publishing": 4392,
    "what a fresh start replaced is merged elsewhere": 4209,
    "a rollback comes between publishing and storing": 963,
    "a rollback restores what was held back, while others train on": 780,
    "a model that was kept under two numbers becomes current": 414,
}


@pytest.mark.slow
@pytest.mark.parametrize("case", RARE)
def test_the_invariants_hold_in_a_rare_case(case):
    assert not play(dataclasses.replace(draw(RARE[case]), orders=(), device_keys=False)).broken


def test_a_seed_replays_exactly():
    first, second = play(draw(3)), play(draw(3))
    assert first.results and first == second


def kinds(calendar):
    return [event.kind for day in calendar.days for event in day.events]


def always_superseded(ours, theirs, may_merge):
    return meeting.Meeting(meeting.Fate.SUPERSEDED, theirs, {})


def claim_all_known_work(ancestry, provenance=Ancestry.provenance):
    found = provenance(ancestry)
    return replace(found, recent={**found.recent, **found.ledger.work})


async def write_only_the_first(saver, data, write=Saver.write_model):
    if not saver.last_report():
        await write(saver, data)


async def only_confirm(*_):
    pass


def rolls_back_once(calendar):
    return kinds(calendar).count("rollback") == 1 and "fresh" not in kinds(calendar)


def is_cut_short(calendar):
    return any(day.seconds for day in calendar.days) and bool({"off", "partition"} & set(kinds(calendar)))


def is_long(calendar):
    return len(calendar.days) > 4 and calendar.keep_versions == calendar.exact_rounds == 2


PLANTED = [
    ("all work is held, kept or reported", adoption, "meet", always_superseded, is_cut_short),
    ("no version claims work that it lacks", Ancestry, "provenance", claim_all_known_work, is_cut_short),
    ("one hash", Saver, "write_model", write_only_the_first, lambda c: "add data" in kinds(c)),
    ("a rollback or a fresh start stands", Rounds, "roll_back_to", only_confirm, rolls_back_once),
    (
        "new data is trained on",
        coverage,
        "round_wanted",
        lambda *_, **__: False,
        lambda c: "add data" in kinds(c),
    ),
    ("the fleet comes to rest", coverage, "round_wanted", lambda *_, **__: True, lambda c: len(c.days) == 3),
    ("state is bounded", VersionStore, "prune", lambda *_: [], is_long),
    ("state is bounded", Work, "bounded", lambda work, _: work, is_long),
]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "owner", "attribute", "bug", "wanted"), PLANTED, ids=[p[2] for p in PLANTED]
)
def test_a_planted_bug_is_noticed(monkeypatch, name, owner, attribute, bug, wanted):
    monkeypatch.setattr(owner, attribute, bug)
    seeds = [seed for seed in range(1, 400) if seed % 100 and wanted(draw(seed))]
    assert any(name in play(draw(seed)).broken for seed in seeds[:20])
