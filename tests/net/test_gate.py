"""What a holder of a device key can, and cannot, make an honest node believe."""

import dataclasses

import pytest
from msgspec.structs import replace

from gossipfl.errors import PeerError
from gossipfl.net import tls
from gossipfl.net.gate import Gate
from gossipfl.net.orders import accept_orders, sign_order
from gossipfl.net.signing import Signer
from gossipfl.net.transport import RefusedError
from gossipfl.protocol.messages import Offer, Scores, Sighting, Sync, pack, unpack
from gossipfl.protocol.orders import Kind, Order, OrderBook
from gossipfl.protocol.progress import Ledger
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import History, Member, Result, id_suffix
from gossipfl.protocol.scores import DeviceScore, Figures, merge_scores
from gossipfl.protocol.versions import Version
from gossipfl.protocol.work import Contribution, counter_of
from tests.net.helpers import KEY, nodes, run

RESULT = Result(10, "ab", sha256="ab")


class Device:
    def __init__(self, name, key=None):
        self.signer, self.book, self.refusals = Signer(key or tls.invite(KEY, name)), OrderBook(), []
        process = "0000000a" + id_suffix(name)
        self.row = Member(
            process, name, 1, history=History("01"), result=RESULT, trained=5, device=name, device_key=not key
        )
        self.counter = counter_of(self.row.lineage, process)
        self.gate = Gate(self.signer, self.book, lambda: 0.0, lambda: self.row, self.refusals.append)

    def hears(self, sender, message):
        return unpack(self.gate.incoming(sender.signer.device, sender.gate.outgoing(pack(message))))

    def table(self, *others):
        return Sync(tuple(Sighting(each, 0) for each in (self.row, *others)))


@pytest.fixture
def trio():
    return Device("ash"), Device("birch"), Device("thief")


def test_rows_pass_from_device_to_device_but_none_can_be_written_for_another(trio):
    ash, birch, thief = trio
    laptop = Device("laptop", KEY)
    thief.hears(birch, birch.table())
    thief.hears(laptop, laptop.table())
    heard = ash.hears(thief, thief.table(replace(birch.row, counter=9, samples=10**6)))
    assert [each.member for each in heard.sightings] == [thief.row, birch.row, laptop.row]
    for posing in (birch.row, replace(thief.row, id=birch.row.id), replace(thief.row, device_key=False)):
        for message in (Sync((Sighting(replace(posing, counter=9), 0),)), Offer(posing, "01")):
            with pytest.raises(PeerError):
                ash.hears(thief, message)
    assert all(text.startswith("thief sent a row") for text in ash.refusals) and len(ash.refusals) == 6


def test_work_counts_only_as_its_owner_signed_it(trio):
    ash, birch, thief = trio
    held = thief.hears(
        birch, Offer(birch.row, "01", held={birch.counter: Contribution("birch", "", 1, 50)})
    ).held
    assert ash.hears(thief, Offer(thief.row, "01", held=held)).held == held != {}
    for change in ({"samples": 5000}, {"node": "thief", "samples": 5000}):
        forged = {birch.counter: replace(held[birch.counter], **change)}
        assert ash.hears(thief, Offer(thief.row, "01", held=forged)).held == {}
        assert ash.hears(thief, replace(thief.table(), ledger=Ledger(forged))).ledger.work == {}
        assert ash.hears(thief, Provenance(history=History("01"), recent=forged)).recent == {}


def test_scores_count_only_as_their_device_signed_them(trio):
    ash, birch, thief = trio
    ash.hears(birch, birch.table())
    scores = thief.hears(
        birch, Scores(birch.row, {"birch": DeviceScore("birch", Figures({"f1": 0.2}))})
    ).scores
    assert ash.hears(thief, Scores(thief.row, scores)).scores == scores != {}
    for change in ({}, {"node": "thief"}):
        forged = {"birch": replace(scores["birch"], figures=Figures({"f1": 1.0}), **change)}
        assert ash.hears(thief, Scores(thief.row, forged)).scores == {}
        with pytest.raises(PeerError, match="have not signed"):
            ash.hears(thief, Scores(thief.row, verdict=Version(1, "ab", scores=forged)))


def test_a_renamed_board_scores_whichever_of_its_rows_was_heard_last(trio):
    ash, birch, thief = trio
    before = Device("host-b", KEY)
    before.row = replace(before.row, device="birch")
    ash.hears(birch, birch.table())
    for each in (ash, thief):
        each.hears(before, before.table())
    scores = thief.hears(birch, Scores(birch.row, {"birch": DeviceScore("birch")})).scores
    assert ash.hears(thief, Scores(thief.row, scores)).scores == scores != {}


def test_a_device_that_claims_anothers_state_folder_does_not_displace_its_score(trio):
    ash, birch, thief = trio
    thief.row = replace(thief.row, device="birch")
    sheet = {}
    for each, f1 in ((birch, 0.2), (thief, 1.0)):
        ash.hears(each, each.table())
        score = DeviceScore(each.row.node, Figures({"f1": f1}))
        sheet = merge_scores(sheet, ash.hears(each, Scores(each.row, {"birch": score})).scores)
    assert sorted(each.node for each in sheet.values()) == ["birch", "thief"]
    birch.hears(thief, thief.table())
    assert birch.hears(ash, Scores(ash.row, verdict=Version(1, "ab", scores=sheet))).verdict.scores == sheet


def test_a_device_replaces_the_fleets_history_only_on_an_order(trio):
    ash, _, thief = trio
    thief.row = replace(thief.row, history=History("02", ("01",)))
    assert ash.hears(thief, thief.table()).sightings[0].member.history == History("02")
    for message in (Offer(thief.row, "01"), Provenance(history=thief.row.history)):
        with pytest.raises(PeerError, match="has not ordered"):
            ash.hears(thief, message)
    accept_orders(
        ash.book, ash.signer, "", [sign_order(Signer(KEY), Order(1, Kind.ROLLBACK, "", histories=("01",)))]
    )
    assert ash.hears(thief, Offer(thief.row, "01")).member == thief.row


def test_tls_names_the_device_and_a_device_cannot_invite_another():
    async def scenario(stack):
        key = tls.invite(KEY, "thief")
        fleet, device = await nodes(stack, {}, {"key": key})
        async with fleet.client.open(device.target) as there, device.client.open(fleet.target) as back:
            assert (there.device, back.device) == ("thief", "")
        own = tls.Ed25519PrivateKey.from_private_bytes(key.seed)
        minted = dataclasses.replace(key, certificate=tls._certificate("gossipfl node", own, own))
        (forger,) = await nodes(stack, {"key": minted})
        fleet.server.shut_out({"thief"})
        for caller, error in ((forger, PeerError), (device, PeerError), (device, RefusedError)):
            with pytest.raises(error):
                await caller.ask(fleet.target)
        assert fleet.received == []

    run(scenario)
