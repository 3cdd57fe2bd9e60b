"""Scoring a published version on every device, and the verdict that follows."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from typing import Mapping

from msgspec.structs import replace

from gossipfl.errors import PeerError
from gossipfl.net.transport import Channel, Target, Transport, request
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.model.rounds import Rounds
from gossipfl.node.runtime import Runtime
from gossipfl.protocol import finish, messages, verdict, wire
from gossipfl.protocol.messages import Scores
from gossipfl.protocol.records import Member, Result
from gossipfl.protocol.scores import DeviceScore, by_scorer, merge_scores
from gossipfl.protocol.versions import Version

_SWAP_SECONDS = 0.05
_RETRY_SECONDS = 0.5
_IDLE_SECONDS = 60.0


class Scoresheet:
    """Owns the scores of the result's version. They spread by anti-entropy, until a verdict does instead."""

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        transport: Transport,
        ancestry: Ancestry,
        rounds: Rounds,
        timeout: float,
    ) -> None:
        self._runtime, self._fleet, self._transport = runtime, fleet, transport
        self._ancestry, self._rounds, self._timeout = ancestry, rounds, timeout
        self._published = self._digest = ""
        self._scores: dict[str, DeviceScore] = {}

    @property
    def digest(self) -> str:
        return self._digest if self._open() else ""

    def unscored(self) -> list[Member]:
        if not self._open():
            return []
        scored, due = by_scorer(self._scores), finish.scorers(self._fleet.roster().same_lineage)
        return [each for each in due if (each.device, each.node) not in scored]

    def add(self, published: str, scores: Mapping[str, DeviceScore]) -> None:
        if not (self._open() and published == self._published):
            return
        self._scores = merge_scores(self._scores, scores)
        scorers = sorted(by_scorer(self._scores))
        self._digest = hashlib.sha256(wire.encode(scorers)).hexdigest()[:16] if scorers else ""
        self._fleet.refresh()
        self._runtime.changed()

    async def judge(self, on_hand: frozenset[str]) -> None:
        if self._open():
            await self._rounds.conclude(*verdict.judge(self._ancestry.versions[0], self._scores, on_hand))

    async def add_late(self, device: str, score: DeviceScore, last_current: str) -> None:
        """A device that was away is heard, if the version was made from the one that it had.

        After several rounds it only warns: going back would cost the fleet all of them.
        """
        version, held = self._ancestry.versions[0], self._ancestry.versions[-1]
        if last_current in version.parents and held.sha256 == version.sha256:
            judged, current = verdict.judge(
                version, merge_scores(version.scores, {device: score}), {last_current}
            )
            if judged.worse:
                await self._rounds.conclude(judged, current)
        elif worse := verdict.judge(Version(0, "", parents=(last_current,)), {device: score}, {last_current})[
            0
        ].worse:
            detail = f"Version {held.number} was made while this device was away. {worse}"
            self._runtime.log.warning("version is worse", version=held.number, detail=detail)

    async def swap(self) -> None:
        me, runtime = self._fleet.me, self._runtime
        roster = self._fleet.roster()
        holders = roster.callable(roster.same_lineage) if me.result else ()
        differing = [each for each in holders if _same_model(me, each) and _knowledge(me) != _knowledge(each)]
        if not differing:
            await runtime.wait_for_change(_IDLE_SECONDS)
            await asyncio.sleep(self._fleet.roster().lag)
            return
        rest = _RETRY_SECONDS
        with contextlib.suppress(PeerError):
            async with self._transport.open(Target.of(runtime.rng.choice(differing))) as channel:
                reply = await request(channel, self._ours(), Scores, self._timeout)
            await self._hear(reply)
            rest = _SWAP_SECONDS
        await asyncio.sleep(max(rest, self._fleet.roster().lag))

    async def answer(self, channel: Channel, theirs: Scores) -> None:
        await self._hear(theirs)
        await channel.send(messages.pack(self._ours()))

    def _ours(self) -> Scores:
        me = self._fleet.refresh()
        if me.result and me.result.votes:
            return Scores(me, verdict=self._ancestry.versions[0])
        return Scores(me, dict(self._scores) if self._open() else {})

    async def _hear(self, theirs: Scores) -> None:
        member, me = theirs.member, self._fleet.refresh()
        self._fleet.hear(member)
        self._runtime.changed()
        ours, result, judged = me.result, member.result, theirs.verdict
        if not (ours and result and _same_model(me, member)) or member.id in self._fleet.roster().excluded:
            return
        if judged is None:
            self.add(result.published, theirs.scores)
        elif result > ours and (judged.sha256, judged.held_back) == (ours.published, ours.held_back):
            if (me.device_key or member.device_key) and me.evaluates and not judged.held_back:
                await self._check_verdict(me, judged, result.number)
            else:
                await self._rounds.conclude(judged, ours.sha256, result.number)

    async def _check_verdict(self, me: Member, theirs: Version, number: int) -> None:
        """Scores are signed and a verdict is not, so we judge again, with any scores that it leaves out."""
        version, waiting = self._ancestry.versions[0], self._open()
        scores = merge_scores(self._scores if waiting else version.scores, theirs.scores)
        if own := by_scorer(scores).get((me.device, me.node)):
            unjudged = replace(version, number=theirs.number, worse="")
            await self._rounds.conclude(*verdict.judge(unjudged, scores, own.changes), number)
        elif waiting:  # for our own score
            self.add(theirs.sha256, theirs.scores)
        else:  # we came after the verdict
            await self._rounds.conclude(theirs, theirs.sha256, number)

    def _open(self) -> bool:
        """Whether our result awaits its verdict. Another result has an empty sheet."""
        result = self._ancestry.result
        published = result.published if result and not result.votes else ""
        if published != self._published:
            self._published, self._digest, self._scores = published, "", {}
        return bool(published)


def _same_model(a: Member, b: Member) -> bool:
    return bool(a.result and b.result and a.lineage == b.lineage and a.result.models == b.result.models)


def _knowledge(member: Member) -> tuple[Result | None, str]:
    return member.result, member.scoresheet
