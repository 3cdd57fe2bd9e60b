"""One enrolment's rounds: from the model that it opens with, until the trainer ends or enrols again."""

from __future__ import annotations

import asyncio
import dataclasses
import math
from functools import partial
from typing import Awaitable, Callable, Mapping

from msgspec.structs import replace

from gossipfl.errors import GossipError
from gossipfl.learning.default import DefaultRule
from gossipfl.learning.influence import relay_weight
from gossipfl.learning.plain import PlainAveraging
from gossipfl.learning.rule import Rule
from gossipfl.learning.tuning import Tuning
from gossipfl.net.transport import Channel, Transport
from gossipfl.node.conclusion import Conclusion
from gossipfl.node.exchange.averaging import Averaging
from gossipfl.node.exchange.dialling import Exchanges
from gossipfl.node.exchange.lead import LeadWatch
from gossipfl.node.exchange.mixes import Mixes
from gossipfl.node.exchange.peer_filter import PeerFilter
from gossipfl.node.exchange.transfer import Transfers
from gossipfl.node.mailbox import Mailbox, Status
from gossipfl.node.members.fleet import Fleet
from gossipfl.node.members.gossip import Gossip
from gossipfl.node.members.layouts import LayoutCheck
from gossipfl.node.model.adoption import Adoption
from gossipfl.node.model.ancestry import Ancestry
from gossipfl.node.model.archive import Archive
from gossipfl.node.model.downloads import Downloads
from gossipfl.node.model.evaluation import Evaluator
from gossipfl.node.model.files import ModelFiles
from gossipfl.node.model.live import LiveModel
from gossipfl.node.model.resume import Opening
from gossipfl.node.model.rollback import snapshot_copier
from gossipfl.node.model.rounds import Rounds
from gossipfl.node.model.saving import Saver
from gossipfl.node.model.scoring import Scoresheet
from gossipfl.node.model.state import ModelState
from gossipfl.node.next_round import NextRound
from gossipfl.node.phase_driver import PhaseDriver
from gossipfl.node.reports.crash_dump import RunState
from gossipfl.node.reports.metrics import MetricsRecorder
from gossipfl.node.reports.outcome import Outcome
from gossipfl.node.reports.results import Results
from gossipfl.node.reports.totals import totals_since
from gossipfl.node.requests import Request, Requests
from gossipfl.node.runtime import Runtime
from gossipfl.node.stall import StallWatch
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.activity import Activity
from gossipfl.protocol.budget import Budget
from gossipfl.protocol.orders import OrderBook
from gossipfl.protocol.phases import Action, Facts, Phase, Settings, Stage
from gossipfl.protocol.progress import ProgressEstimate
from gossipfl.protocol.provenance import Provenance
from gossipfl.protocol.records import Lineage, Member, State
from gossipfl.store.checkpoints import Totals
from gossipfl.store.folder import StateFolder
from gossipfl.weights.packing import Packing

_ORDER_SECONDS = 1.0
_SKEWED = 0.5


@dataclasses.dataclass(frozen=True)
class Carried:
    """What one run of a process hands to the next, beside the model."""

    counts: Totals  # the process's own, as far as they are in the model's
    reported: object = None
    opened_at: float = -math.inf
    first: bool = True
    standby: bool = False
    reread_in: Lineage | None = None


class Run:
    """Owns the phase, the ledger, the exchanges, the model, the rule and the state folder.

    It makes each part and hands it what it uses, gathers the life cycle's facts, and carries out its actions.
    """

    def __init__(
        self,
        options: NodeOptions,
        runtime: Runtime,
        mailbox: Mailbox,
        fleet: Fleet,
        gossip: Gossip,
        transport: Transport,
        opening: Opening,
        folder: StateFolder,
        carried: Carried,
        orders: OrderBook,
        *,
        bytes_sent: Callable[[], int],
        leaving: Callable[[], bool],
        too_hot: Callable[[], bool],
        data_changed: Callable[[], bool],
    ) -> None:
        enrolment, checkpoint = opening.enrolment, opening.checkpoint
        adapter, layout, packing = enrolment.adapter, checkpoint.layout, Packing(checkpoint.layout)
        self._runtime, self._mailbox, self._fleet, self._gossip = runtime, mailbox, fleet, gossip
        self._bytes_sent, self._leaving = bytes_sent, leaving
        self._too_hot, self._data_changed = too_hot, data_changed
        self._options, self._folder, self._layout, self._digest = options, folder, layout, layout.digest()
        self._enrolment, self._first = enrolment, carried.first
        self.totals = totals_since(checkpoint.totals, carried.counts, self._process_counts)
        self._earlier_exchanges = carried.counts.exchanges
        self._untrained_optimizer, self._sample_ids = opening.untrained_optimizer, opening.sample_ids
        stay = options.stay or (options.watch and enrolment.resumable)
        self._usual = Settings(
            options.no_mdns, options.timeout, options.finish_timeout, stay, enrolment.resumable, options.watch
        )
        self._standby, self._orders, self._first_model = carried.standby, orders, opening.first_model

        process, provenance, files = fleet.me.id, checkpoint.provenance, ModelFiles(layout, enrolment.grow)
        self.budget = budget = Budget(
            process,
            provenance,
            opening.sample_ids.changed_since,
            options.finish_timeout,
            carried.counts.samples_trained,
        )
        self._ancestry = ancestry = Ancestry(process, provenance, budget)
        self._rule = rule = _make_rule(opening, options, runtime)
        self._live = live = LiveModel(adapter, layout, rule, mailbox)
        self._saver = saver = Saver(runtime, folder, checkpoint, self.totals)
        copier = snapshot_copier(options, adapter, folder.path)
        self._model = model = ModelState(
            options, runtime, mailbox, fleet, ancestry, live, saver, copier, opening
        )
        self._archive = archive = Archive(
            runtime, fleet, transport, folder, ancestry, files, options.keep_versions
        )
        self._rounds = rounds = Rounds(
            runtime, fleet, budget, ancestry, model, archive, files, carried.opened_at
        )
        self._adoption = adoption = Adoption(runtime, fleet, budget, ancestry, model, archive, files)
        self._evaluator = Evaluator(runtime, mailbox, enrolment, ancestry, model, live, archive, files)
        self._scoresheet = Scoresheet(runtime, fleet, transport, ancestry, rounds, options.timeout)
        self._filter = peer_filter = PeerFilter(runtime, fleet, robust=options.robust)
        averaging = Averaging(runtime, mailbox, adapter, model, peer_filter, packing, options.timeout)
        self._mixes = mixes = Mixes(
            options, mailbox, fleet, ancestry, model, rule, averaging, peer_filter, layout, packing,
            has_moments=adapter.has_moments,
        )  # fmt: skip
        transfers = Transfers(runtime, layout, model, adoption, peer_filter, options.timeout)
        self._exchanges = Exchanges(
            runtime, mailbox, fleet, transport, budget, ancestry, rule, mixes, transfers, options.timeout,
            reconcile=rounds.reconcile,
            on_model_taken=self._model_taken,
            announce=gossip.announce,
        )  # fmt: skip
        self._lead = LeadWatch(runtime, mailbox, enrolment)
        self._layouts = LayoutCheck(runtime, fleet, transport, layout, options.timeout, enrolment.adapts_to)
        self._downloads = Downloads(runtime, mailbox, model, archive, options.timeout)
        self._metrics = metrics = MetricsRecorder(
            runtime, fleet, folder, self.totals, tensorboard=options.tensorboard
        )
        self._results = Results(
            runtime, fleet, ancestry, model, adoption, archive, saver, metrics, self.totals, carried.reported
        )
        self._conclusion = Conclusion(
            options, runtime, mailbox, fleet, gossip, archive, self._evaluator, self._scoresheet,
            self._results,
        )  # fmt: skip
        self._requests = Requests(
            self._exchanges, self._layouts, self._scoresheet, archive, self._downloads, adoption, rounds,
            self._results, self._model_taken,
        )  # fmt: skip
        self._next_round = NextRound(
            options, ancestry, archive, rounds, self._results, orders, folder.versions.announced(),
            resumable=enrolment.resumable,
            cooling=lambda: self._driver.phase.stage is Stage.COOLING,
            reread_in=carried.reread_in,
        )  # fmt: skip
        self._stall = StallWatch(runtime, mailbox)
        stage = Stage.DISCOVERING if carried.first else Stage.COMPARING_LAYOUTS
        first = Phase(stage, since=fleet.running_time(), resumed=provenance.work > 0)
        self._driver = PhaseDriver(runtime, mailbox, fleet, gossip, first, self._facts, self._act)

        self._weight = 0.0
        self._already_finished: bool | None = None  # known from the first turn on
        self._retired = False

    def start(self) -> None:
        self._folder.note_process(self._fleet.me.id)
        self._mailbox.follow_steps(self._rule)
        self._gossip.carry_ledger(self.budget)
        background = (
            self._exchanges.dial_next,
            self._model.snapshot_and_save,
            self._layouts.compare_with_newcomers,
            self._metrics.record_if_quiet,
            self._archive.fetch_parents,
            self._scoresheet.swap,
            self._start_anew_if_ordered,
        )
        self._tasks = [self._driver.start(), *map(self._runtime.repeat, background)]

    # For the trainer

    async def next_turn(self, *, standby: bool = False, timeout: float | None = None) -> Action:
        """Ends the trainer's last turn, and waits for its next: TRAIN, REPORT, ENROL or EXIT.

        With `standby`, a trainer that enrolled for one round says that it stays for the next. A node that
        is staying after `timeout` seconds, with nothing to do, gets ENROL.
        """
        self._standby = standby
        turn = await (self._driver.next_turn() if timeout is None else self._turn_within(timeout))
        if turn is Action.TRAIN and self._options.watch and self._ancestry.earlier_work:
            self._metrics.thin_out()
        if self._already_finished is None:
            me = self._fleet.refresh()
            self._already_finished = me.result is not None and not self._next_round.wanted(me)
            self._fleet.refresh()
            if self._already_finished and self._first and not self._options.watch:
                further, anew = (
                    ("raise --epochs", "add --fresh")
                    if self._enrolment.resumable
                    else ("raise epochs", "pass fresh=True")
                )
                detail = f"This run has finished. To train further, {further}; to start anew, {anew}."
                self._runtime.log.warning("already finished", detail=detail)
        return turn

    def record(self, metrics: Mapping[str, float]) -> None:
        self._metrics.record(metrics)

    async def report(self) -> Outcome | None:
        return await self._conclusion.report()

    def post_provenance(self, job: Callable[[Provenance, Totals], object]) -> None:
        """Queues a job that is told what the model holds. It follows the loading of that model."""
        self._mailbox.submit(partial(job, self._model.provenance(), self.totals()))

    # For the host

    def update(self, host_row: Member) -> tuple[Member, Status]:
        """Brings the work and the progress up to date, and completes our row from the owner of each field."""
        enrolment, ancestry, budget, fleet = self._enrolment, self._ancestry, self.budget, self._fleet
        samples, device, stall = self._mailbox.samples, self._folder.data_id, self._stall
        me = replace(host_row, device=device, data_id=enrolment.data_id or device)
        self._model.count_steps(me)
        me = replace(
            me,
            state=self._driver.phase.state,
            layout=self._digest,
            lineage=ancestry.lineage,
            history=ancestry.history,
            work=ancestry.work,
            earlier_work=ancestry.earlier_work,
            isolated=self._model.isolated,
            diverged=self._model.diverged,
            result=ancestry.result,
            scoresheet=self._scoresheet.digest,
            version=self._archive.current_number,
            last_version=max(self._archive.last_number, *(each.number for each in ancestry.versions), 0),
            evaluates=enrolment.evaluate is not None,
            standby=self._standby or (self._usual.stay and self._usual.resumable),
            idle=stall.idle,
            stalled=stall.stalled,
            holding=self._rule.holding,
            set_aside=self._filter.set_aside,
            samples=enrolment.samples,
            epochs=enrolment.epochs or 0,
            metrics=self._metrics.latest,
        )
        # The rest follows from those fields and the other members' rows.
        roster = fleet.roster(me)
        relays = roster.partly_linked and me.state is State.FOLLOWING
        due = (
            me.result is not None
            and me.state is not State.FINISHED
            and fleet.running_time() >= self._next_round.due_at(me)
        )
        order = self._orders.opening(me.lineage)
        if budget.update(me, roster, self._runtime.now(), round_due=due, order=order):
            weight = self._rule.weight(me, roster.weight_peers) or relay_weight(roster.weight_peers) * relays
            self._weight = 0 if me.id in roster.excluded else weight
        estimate, adapt_to = budget.estimate, self._layouts.to_adapt_to
        progress = estimate.progress(samples)
        me = replace(me, weight=self._weight, relays=relays)
        ended, closing = me.state is not State.TRAINING, self._driver.phase.stage is Stage.CLOSING
        me = replace(
            me,
            unsettled=self._exchanges.unsettled(roster, closing=closing) and ended and me.mixes,
            reopens=bool(me.result)
            and enrolment.resumable
            and not me.standby
            and self._next_round.wanted(me),
            statement=budget.statement,
            trained=budget.our_work,
            progress=progress,
        )
        self._next_round.note_data(me, changed=self._data_changed())
        return me, Status(
            waiting_for=self._driver.waiting_for,
            state=me.state,
            estimate=ProgressEstimate(done_at=0) if adapt_to or self._next_round.rereading else estimate,
            epochs=budget.passes or budget.epochs,
            speed=me.speed,
            peers=roster.peers,
            mixing=roster.mixing,
            already_finished=bool(self._already_finished),
            peer_layouts=adapt_to,
            supplied=me.lineage.supplied,
            lr=order.lr if order else 0.0,
            skew=self._rule.skew(me, roster.mixing),
            pause_ordered=me.pause_ordered,
            supplier_near=roster.supplier_near,
        )

    async def answer(self, channel: Channel, message: Request) -> None:
        await self._requests.answer(channel, message)

    async def roll_back_to(self, sha256: str) -> str:
        return await self._requests.roll_back_to(sha256)

    def tick(self) -> None:
        """Drops what belongs to peers that are gone, and checks the trainer and the state folder."""
        me, stall = self._fleet.me, self._stall
        for part in (self._exchanges, self._filter, self._layouts):
            part.prune()
        self._saver.check_folder()
        self._limit_lead()
        before = stall.idle, stall.stalled
        stall.update(self._fleet.running_time(), training=me.state is State.TRAINING)
        if before != (stall.idle, stall.stalled):
            self._gossip.announce()
        if me.state is State.FOLLOWING and me.trained and not me.paused and me.progress < 1:
            self._warn_of_early_end(me)
        if self.budget.epochs > me.epochs > 0:
            detail = f"A peer asks for {self.budget.epochs:g} epochs, and the largest counts."
            self._runtime.warn_once("epochs differ", detail)

    def advance(self) -> None:
        self._driver.advance()

    async def model_file(self) -> bytes:
        return await self._downloads.copy()

    async def current_file(self) -> bytes:
        if data := await self._archive.read(self._archive.current):
            return data
        raise GossipError("This node's copy of the current version is damaged.")

    def activity(self) -> Activity:
        return Activity(
            exchanges=self._earlier_exchanges + self._mixes.count,
            rollbacks=self._model.rollbacks,
            partners=self._mixes.partners(),
            failure=self._exchanges.failure,
            loss_invalid=self._metrics.loss_invalid,
        )

    def crash_state(self) -> RunState:
        return RunState(self.totals(), self._layout, self._live.model_file)

    def leave(self) -> None:
        self._exchanges.close()
        self._mailbox.submit(self._rule.training_ended)
        self._driver.advance()

    async def retire(self) -> tuple[Opening, Carried]:
        """Ends the run while the process stays a member, and returns what the next one goes on from."""
        self._retired = True
        self._exchanges.close()
        self._mailbox.submit(self._rule.training_ended)
        await self._exchanges.until_free()
        await self.save()
        async with self._model.in_use:
            checkpoint = dataclasses.replace(await self._model.latest(), totals=self.totals())
        for task in self._tasks:
            task.cancel()
        self._mailbox.resume()
        self._limit_lead()
        self._gossip.carry_ledger(None)
        opening = Opening(
            self._enrolment,
            checkpoint,
            self._untrained_optimizer,
            self._sample_ids,
            self._model.result_file,
            self._first_model,
        )
        return opening, Carried(
            self._process_counts(),
            self._results.last_reported,
            self._rounds.opened_at,
            False,
            self._standby,
            self._next_round.reread_in,
        )

    async def save(self) -> None:
        """Takes a checkpoint now."""
        self._saver.check_folder()
        await self._model.capture()
        await self._model.save()

    async def _start_anew_if_ordered(self) -> None:
        order = self._orders.fresh_start_for(self._ancestry.history)
        if order and self._first_model and not (self._fleet.me.pause_ordered or self._exchanges.closed):
            await self._requests.start_anew(order, self._first_model)
            await self.save()
        await asyncio.sleep(_ORDER_SECONDS)

    def _warn_of_early_end(self, me: Member) -> None:
        training = [each for each in self._fleet.roster().mixing if each.state is State.TRAINING]
        if self._rule.skew(me, training) > _SKEWED:
            self._runtime.warn_once(
                "ended early",
                "This node's loop has ended, and nodes with other data train on. It now only copies their "
                "model, which will forget what only this node has, such as its classes. So that all end "
                "together, pass epochs to join() and loop over node.batches(loader).",
            )

    def _limit_lead(self) -> None:
        me, roster, exchanges = self._fleet.me, self._fleet.roster(), self._exchanges
        mixing = me.state is State.TRAINING and bool(roster.neighbours()) and not exchanges.closed
        needed = self._rule.max_lead(me, roster.mixing)
        self._lead.update(needed, self._mixes.count, exchanges.quiet_seconds, mixing=mixing)

    def _process_counts(self) -> Totals:
        mixes, runtime = self._earlier_exchanges + self._mixes.count, self._runtime
        return Totals(self._mailbox.samples, mixes, self._bytes_sent(), runtime.now() - runtime.started)

    # The life cycle

    async def _turn_within(self, seconds: float) -> Action:
        """Staying begins only as a turn ends, and any other stage leads to a turn, so one look is enough."""
        turn = asyncio.ensure_future(self._driver.next_turn())
        try:
            await asyncio.wait([turn], timeout=seconds)
            staying = self._driver.phase.stage is Stage.STAYING and not turn.done()
            return Action.ENROL if staying else await turn
        finally:
            turn.cancel()

    def _settings(self) -> Settings:
        """A trainer on standby is not called back into the round that it has ended."""
        if not self._standby:
            return self._usual
        finished = self._driver.phase.state is State.FINISHED
        return replace(self._usual, stay=True, resumable=self._usual.resumable or finished)

    def _check_for_copy(self) -> None:
        """Before anything is decided, or the copy's data might pass for ours, and never be trained on."""
        for member in self._fleet.roster().live:
            if member.device == self._folder.data_id and not self._folder.was_used_by(member.id):
                self._folder.renew_identity()
                detail = "One of the two state folders is a copy. They now count as two devices."
                self._runtime.log.info("state folder copied", peer=member.node, detail=detail)
                self._gossip.announce()

    def _facts(self, trainer_waiting: bool, acting: bool) -> Facts:
        fleet, exchanges, budget = self._fleet, self._exchanges, self.budget
        self._check_for_copy()
        self._rounds.reconcile()  # first, or we might wait for the very model that --fresh is to replace
        roster, closing = fleet.roster(), self._driver.phase.stage is Stage.CLOSING
        return Facts(
            me=fleet.me,
            roster=roster,
            neighbours=roster.neighbours(),
            settings=self._settings(),
            started=self._runtime.started,
            contacts_tried=self._gossip.contacts_tried,
            layouts_compared=self._layouts.settled(),
            trainer_waiting=trainer_waiting,
            leaving=self._leaving(),
            acting=acting or self._retired,
            data_changed=self._data_changed(),
            rereading=self._next_round.rereading,
            layout_outgrown=bool(self._layouts.to_adapt_to),
            round_due_at=self._next_round.due_at(fleet.me),
            parents_on_hand=not self._archive.awaits_parents(),
            evaluated=self._evaluator.done,
            unscored=self._scoresheet.unscored(),
            reported=self._results.reported,
            work_missing=closing and self._ancestry.lacks_work_of(roster.mixing),
            hot=self._too_hot(),
            budget_spent=budget.estimate.done(self._mailbox.samples),
            fleet_work=budget.fleet_work,
            exchanges=self._mixes.count,
            exchange_seconds=exchanges.slowest_seconds,
            transferring=exchanges.moving_whole_model,
            transfer_seconds=exchanges.whole_model_seconds,
        )

    def _act(self, action: Action) -> Callable[[], Awaitable[None]] | None:
        """Does what takes no time. Returns the rest, which the life cycle waits for."""
        if action is Action.END_TRAINING:
            self._mailbox.submit(self._rule.training_ended)
        elif action is Action.PUBLISH:
            self._exchanges.suspend_mixing()
        elif action is Action.OPEN_ROUND:
            self._rounds.open()
            self._gossip.announce()
        elif action is Action.REPORT:
            self._model.install_result()
            if self._results.failure:
                raise self._results.failure
        slow = {
            Action.SAVE: self.save,
            Action.PUBLISH: self._publish,
            Action.GIVE_UP: self._give_up,
            Action.STORE: self._conclusion.store,
            Action.EVALUATE: self._conclusion.evaluate,
            Action.JUDGE: self._conclusion.judge,
        }
        return slow.get(action)

    async def _publish(self) -> None:
        try:
            await self._exchanges.abort_mixes("we publish")
            await self._rounds.publish()
        finally:
            self._exchanges.resume_mixing()

    async def _give_up(self) -> None:
        self._exchanges.close()
        await self.save()
        self._saver.stop()  # the checkpoint must stay that of an unfinished round
        await self._rounds.publish()

    def _model_taken(self) -> None:
        self._driver.advance()
        self._gossip.announce()


def _make_rule(opening: Opening, options: NodeOptions, runtime: Runtime) -> Rule:
    enrolment = opening.enrolment
    if enrolment.tuning is None:
        return PlainAveraging(enrolment.adapter, Tuning())
    tuning = (
        dataclasses.replace(enrolment.tuning, hold_from=math.inf)
        if options.local_batch_norm
        else enrolment.tuning
    )
    return DefaultRule(enrolment.adapter, tuning, runtime.log)
