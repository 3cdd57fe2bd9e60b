"""What must hold in every run, checked against what the simulator knows to have happened."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from gossipfl.node.reports.outcome import Outcome
from gossipfl.protocol.records import Member
from gossipfl.store.model_file import parse_model
from testbed.simulator.schedule import Schedule

if TYPE_CHECKING:
    from testbed.simulator.learner import Learner

MAX_HONEST_WEIGHT = 100.0  # training draws the weights towards values of about 1
_ROUNDING = 1e-4
# From the end of a fault until all know of each other again: a dial that hangs, and a swap or two.
_RECOVERY_SECONDS = 6.0


class Breaches:
    """Collects the breaches of one run, and counts how often each invariant was checked."""

    def __init__(self) -> None:
        self.broken: dict[str, str] = {}  # by name, the first breach
        self.checked: Counter[str] = Counter()

    def require(self, name: str, holds: Any, detail: str) -> None:
        self.checked[name] += 1
        if not holds:
            self.broken.setdefault(name, detail)


class Invariants(Breaches):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self.learners: list[Learner] = []
        self.disturbed_until = -np.inf  # by a fault that kept nodes apart
        self.first_result_at = np.inf
        self.mean_is_known = schedule.steady
        self._schedule = schedule
        self._pulls: dict[str, np.ndarray] = {}
        self._data = {str(device.data): device.samples for device in schedule.devices}

    def logged(self, host: str, level: str, event: str, fields: dict[str, Any]) -> None:
        if level == "error":
            self.require("no internal error", False, f"{host}: {event} {fields}")
        elif event == "peer set aside":
            self.require("no honest node set aside", False, f"{host} set {fields['peer']} aside")
        elif event == "pull clipped":
            self.mean_is_known = False

    def stepped(self, learner: Learner) -> None:
        me, run, host = learner.process.me, learner.process.run, learner.device.host
        if not learner.spoilt:
            self.sound(host, learner.model)
        trained = {each.process.id: each.process.mailbox.samples for each in self.learners}
        on_device = sum(each.process.mailbox.samples for each in self.learners if each.device.host == host)
        self.require(
            "no work counted twice",
            all(each.samples <= trained[key[8:]] for key, each in run.budget.ledger.work.items())
            and max(me.work, me.result.work if me.result else 0) <= sum(trained.values())
            and all(each.samples == self._data[each.data_id] for each in run.budget.ledger.data.values())
            and run.totals().samples_trained <= on_device,
            f"{host} counts more than was trained",
        )

    def sound(self, host: str, model: dict[str, np.ndarray]) -> None:
        self.require(
            "weights finite", np.abs(model["w"]).max() < MAX_HONEST_WEIGHT, f"{host} has bad weights"
        )

    def pulled(self, exchange: str, ours: Member, theirs: Member, change: np.ndarray) -> None:
        """A clipped pull moves the mean on purpose."""
        if self._schedule.robust:
            return
        weighed = change * ours.weight / (ours.weight + theirs.weight)
        if exchange in self._pulls:
            other = self._pulls.pop(exchange)
            moved = np.abs(weighed + other).max() / max(1, np.abs(other).max())
            self.require("pair's mean kept", moved < _ROUNDING, f"{ours.node} and {theirs.node}: {moved:.2g}")
        else:
            self._pulls[exchange] = weighed

    def concluded(self, learner: Learner, outcome: Outcome) -> None:
        host, data = learner.device.host, learner.process.folder.model.read_bytes()
        final, report = parse_model(data).tensors, learner.process.folder.read_result()
        hashes = {hashlib.sha256(data).hexdigest(), outcome.model_sha256, report.get("model_sha256")}
        self.require("one hash", len(hashes) == 1, f"{host}'s files are not those of its result")
        self.stepped(learner)
        self.sound(host, final)
        alike = all(np.array_equal(final[name], array) for name, array in learner.model.items())
        self.require("one hash", alike, f"{host}'s live model is not its result")

    def ended(self) -> None:
        if self.mean_is_known:
            samples = [each.device.samples for each in self.learners]
            moved = np.abs(np.average([each.mixed_by for each in self.learners], 0, samples)).max()
            self.require("fleet's mean kept", moved < _ROUNDING, f"it moved by {moved:.2g}")
        # Nodes that stay must agree whatever happened. Others may have finished and left while apart.
        settled = self.first_result_at - _RECOVERY_SECONDS
        if self._schedule.stay:
            self._agree([each for each in self.learners if each.process.running])
        elif self.disturbed_until < settled:
            # Data that comes during the finish reopens the run, but only for those that have not yet left.
            early = [each for each in self.learners if each.started < settled]
            late_data = self._data.keys() - {str(each.device.data) for each in early}
            groups = defaultdict(list)
            for each in early:
                if each.result:
                    groups[each.data_in_result.intersection(late_data)].append(each)
            for together in groups.values():
                self._agree(together)

    def _agree(self, together: list[Learner]) -> None:
        results = {each.device.host: each.result and each.result.sha256[:8] for each in together}
        self.require("one hash", len(set(results.values())) <= 1, f"{results}")
        self.checked["fleets that had to agree"] += len(results) > 1
