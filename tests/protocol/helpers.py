from hypothesis import strategies as st
from msgspec.structs import replace

from gossipfl.protocol import provenance
from gossipfl.protocol.activity import Notice
from gossipfl.protocol.coverage import Coverage
from gossipfl.protocol.journal import Journal, Point
from gossipfl.protocol.messages import (
    Adapts,
    Answer,
    Catalogue,
    Command,
    Describe,
    Fetch,
    Grant,
    Introduce,
    MixTerms,
    Offer,
    Receipt,
    Rollback,
    Scores,
    Sighting,
    Sync,
    TaskInfo,
)
from gossipfl.protocol.orders import SignedOrder
from gossipfl.protocol.progress import Ledger
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import History, Lineage, Member, Result, State, Statement
from gossipfl.protocol.scores import Change, DeviceScore, Figures
from gossipfl.protocol.versions import Version
from gossipfl.protocol.work import Contribution, Work, counter_of
from tests.weights.helpers import layout_of

OURS, OTHER = Lineage(start="aa"), Lineage(start="bb")


def row(id, **changes):
    """A node that trains on data of its own."""
    usual = Member(id, f"node-{id}", state=State.TRAINING, layout="1a", lineage=OURS, data_id=f"data-{id}")
    return replace(usual, **{"samples": 100, "weight": 100.0, "device": f"device-{id}", **changes})


def result(work, sha256, votes=1):
    return Result(work, sha256, votes=votes, sha256=sha256)


def trained(model, **samples):
    """The provenance after each node, named in hexadecimal, has trained that much more into it."""
    ledger, recent = model.ledger.copy(), dict(model.recent)
    for node, count in samples.items():
        key = counter_of(model.lineage, node)
        entry = Contribution(node, f"data-{node}", model.lineage.round, ledger.by(key) + count)
        ledger.work[key] = recent[key] = entry
        ledger.note_data(f"device-{node}", Statement(1, node, entry.data_id, 100, 100))
    return replace(model, recent=recent, ledger=ledger)


def finished(model, sha256, number=1, epochs=1.0):
    version = provenance.as_version(model, number, sha256, epochs, epochs)
    return provenance.conclude(provenance.publish(model, version, epochs, epochs), version, version)


# Few distinct values, so that ties are common.
works = st.sampled_from([0, 1, 100, 104, 1000, 2**53])
lineages = st.just(OURS) | st.builds(
    Lineage,
    st.sampled_from(["aa", "bb"]),
    st.booleans(),
    st.integers(1, 2),
    st.sampled_from(["", "0c"]),
    st.integers(0, 1),
)
history_ids = st.sampled_from(["00001a", "00001b", "00011c"])
histories = st.just(History()) | st.builds(History, history_ids, st.lists(history_ids, max_size=2).map(tuple))
results = st.none() | st.builds(result, works, st.sampled_from(["0a", "0b"]), st.integers(0, 2))
rows = st.builds(
    row,
    st.text("0123456789abcdef", min_size=1, max_size=16),
    node=st.text(max_size=8),
    state=st.sampled_from(State),
    layout=st.sampled_from(["1a"] * 6 + ["2b", ""]),
    lineage=lineages,
    history=histories,
    work=works,
    earlier_work=works,
    isolated=st.booleans(),
    result=results,
    samples=st.sampled_from([0, 100]),
    weight=st.sampled_from([100.0, 0.0, 0.5]),
    metrics=st.dictionaries(st.sampled_from(["loss", "accuracy"]), st.floats(-1e9, 1e9)),
)


# Each field differs from its default. Stored bytes are compared with these, so their values never change.
COVERED = {"d1": Coverage("photos", 100, 2.5, 3, whole=False)}
COUNTERS = {"a1": Contribution("orin", "photos", 3, 7)}
LEDGER = Ledger(COUNTERS, {"d1": Statement(2, "orin", "photos", 100, 5, 1.5)}, {"cd" * 32: 90})
SCORE = DeviceScore(
    "orin",
    Figures({"accuracy": 0.75}, 4, {"hat é": (4, 4, 3)}),
    weight=4,
    changes={"cd" * 32: Change("accuracy", 1.0, 0.75, samples=4, discordant=1)},
    max_drop=0.03,
)
VERSION = Version(
    2,
    "ab" * 32,
    round=3,
    parents=("cd" * 32,),
    work={"orin": 97},
    missing={"nano": 20},
    left_out={"nano": 21},
    changed={"orin": (5, 100)},
    covered=COVERED,
    scores={"d1": SCORE},
    worse="It fell.",
    held_back=True,
    kept="why",
)
PROVENANCE = Provenance(
    lineage=Lineage("aa", True, 3, "0c", 1),
    history=History("00011c", ("00001a",)),
    earlier=Work({"a0": Contribution("orin", "photos", 2, 50)}, 2, {"orin": 60}, {"orin": 20}),
    recent=COUNTERS,
    ledger=LEDGER,
    covered=COVERED,
    merged=("0d",),
    result=Result(117, "ab" * 32, True, 2, "cd" * 32),
    tried=COVERED,
    versions=(VERSION, Version(1, "cd" * 32)),
)


def one_of_each(member):
    return [
        Sync((Sighting(member, 1.5),), LEDGER),
        Sync(),
        Describe(member, layout_of({"w": (2, 3)}, {"v": ()}, classes=("é", "b"))),
        Adapts(True),
        Introduce(member, TaskInfo(("a", "b"), "summary", "{}", insists=True)),
        Offer(member, "03", MixTerms(True, "0f", "01", "02", True, 0.5, 0.25), COUNTERS),
        Answer(member, MixTerms(), True, COUNTERS),
        PROVENANCE,
        Receipt("no"),
        Fetch("ab"),
        Grant(busy=True, seconds=1.5, absent=True),
        VERSION,
        Scores(member, {"d1": SCORE}, VERSION),
        Catalogue((VERSION,), ("ab",), "ab", 3),
        Rollback("ab"),
        Command(SignedOrder(b"order", b"signature")),
        Journal("0a", 1, 2, 3, True, (Point(4, {"loss": 0.5}, 0.25, 100.0),), (Notice(8, "slow"),), 5.0, 6.0),
    ]


def places(tree):
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(child, (dict, list)):
            yield from places(child)
