"""A device's program, as `gossipfl run --watch` is one. Each step marks a weight of its own.

So the simulator reads from any model exactly which steps it holds, whatever the nodes say.
"""

from __future__ import annotations

import asyncio
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np

from gossipfl.adapters.arrays import ArraysAdapter
from gossipfl.node.model.enrolment import Enrolment, Evaluation, PeerLayout
from gossipfl.protocol.phases import Action
from gossipfl.protocol.scores import Figures
from gossipfl.store.model_file import ModelFile
from testbed.simulator.process import Process
from testbed.simulator.schedule import BATCH

if TYPE_CHECKING:
    from testbed.simulator.months.invariants import Invariants

EPOCHS = 2.0
_MARKS = 255  # in a tensor; a smaller one than a block travels exactly
_STEP_SECONDS = 0.4
_FAINTEST_MARK = 1e-6


@dataclass(frozen=True)
class Data:
    sample_ids: tuple[int, ...]
    classes: tuple[str, ...] = ("a",)
    bad: bool = False

    @property
    def id(self) -> str:
        return f"{hash((self.sample_ids, self.bad)) % 2**64:x}"


def steps_in(tensors: Mapping[str, Any]) -> set[int]:
    marks = np.concatenate([tensors[name] for name in sorted(tensors) if name.startswith("marks")])
    return set(np.flatnonzero(np.abs(marks) > _FAINTEST_MARK).tolist())


class Learner(ArraysAdapter):
    """`harm` is what bad labels do to a model, and good ones undo."""

    def __init__(
        self,
        process: Process,
        data: Data,
        first_weights: int,
        most_steps: int,
        scored: bool,
        invariants: Invariants,
    ) -> None:
        marks = {
            f"marks{index:03}": np.zeros(_MARKS, np.float32) for index in range(most_steps // _MARKS + 1)
        }
        self.model = {
            "start": np.full(1, first_weights, np.float32),
            "harm": np.zeros(1, np.float32),
            **marks,
        }
        super().__init__(self.model)
        self.process, self.on_disk = process, data
        self._data, self._scored, self._invariants = data, scored, invariants
        self._classes: tuple[str, ...] = ()
        self._rng = random.Random(process.id)

    async def run(self, stored_classes: tuple[str, ...]) -> None:
        process, self._classes = self.process, stored_classes
        await process.enrol(self._enrolment())
        while True:
            await self._train()
            turn = await process.next_turn(lambda outcome: self._invariants.reported(self, outcome))
            if turn is Action.EXIT:
                break
            if turn is Action.ENROL:
                await asyncio.sleep(self._rng.choice((0.05, 0.05, 1.0)))  # to read the data
                await process.enrol_again(self._enrolment())
        await process.mailbox.wait(process.host.leave())

    def load(self, tensors: Mapping[str, Any]) -> None:
        self._invariants.overwritten(self, steps_in(self.model) - steps_in(tensors))
        super().load(tensors)

    def _enrolment(self) -> Enrolment:
        data = self._data = self.on_disk
        theirs = (name for peer in self.process.mailbox.status.peer_layouts for name in peer.classes)
        classes = self._classes = tuple(sorted({*self._classes, *data.classes, *theirs}))

        def grow(model: ModelFile) -> Any:
            if not set(model.classes) <= set(classes):
                raise ValueError("it has other classes")
            return model.tensors

        def adapts_to(peer: PeerLayout) -> bool:
            return not set(peer.classes) <= set(classes)

        return Enrolment(
            self,
            len(data.sample_ids),
            classes,
            data_id=data.id,
            epochs=EPOCHS,
            resumable=True,
            sample_ids=np.array(data.sample_ids, np.uint64),
            evaluate=self._evaluate if self._scored else None,
            grow=grow,
            adapts_to=adapts_to,
        )

    def _evaluate(self, _classes: object) -> Evaluation:
        harm = float(np.clip(self.model["harm"][0], 0, 1))
        return Evaluation(Figures({"accuracy": harm if self._data.bad else 1 - harm}, 1000))

    async def _train(self) -> None:
        process = self.process
        await process.mailbox.until_resumed()
        while not process.done:
            await asyncio.sleep(_STEP_SECONDS * self._rng.uniform(0.9, 1.1))
            tensor, place = divmod(self._invariants.stepped(self, self._data), _MARKS)
            self.model[f"marks{tensor:03}"][place] += 1
            self.model["harm"] += np.float32(0.3) * (self._data.bad - self.model["harm"])
            process.mailbox.step(BATCH)
            await process.mailbox.until_resumed()
