"""Where the trainer's thread and the event loop meet.

The node never touches the live model. It queues jobs, which the trainer runs in order inside `step()`.
So a pending pull is always applied before the next snapshot is taken.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import queue
import statistics
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, Callable, Iterator, Sequence, TypeVar

from msgspec import Struct

from gossipfl.learning.rule import Rule
from gossipfl.node.model.enrolment import PeerLayout
from gossipfl.protocol.progress import ProgressEstimate
from gossipfl.protocol.records import Member, State

T = TypeVar("T")

_SPEED_WINDOW_SECONDS = 0.4
_MIN_JOB_TIMEOUT = 1.0
_LEAD_POLL_SECONDS = 0.05
_MAX_STEP_SECONDS = 120.0


class TrainerAwayError(Exception):
    """The trainer did not come to `step()` in time."""


class Status(Struct, frozen=True):
    """All that the trainer's thread may know of the node. It is replaced whenever our row is built."""

    waiting_for: str = ""  # for display
    state: State = State.STARTING
    estimate: ProgressEstimate = ProgressEstimate()
    epochs: float = 0.0  # the passes over the fleet's data in this round
    speed: float = 0.0  # ours
    peers: Sequence[Member] = ()  # the live nodes with our layout
    mixing: Sequence[Member] = ()  # those of them that we mix with
    already_finished: bool = False  # there was a result before our first step
    peer_layouts: Sequence[PeerLayout] = ()  # those that the trainer is to adapt to
    supplied: bool = False  # the model began from weights that were not random
    lr: float = 0.0  # the peak learning rate that an order sets for this round
    skew: float = 0.0  # from 0 to 1: how far the data of those that we mix with differ from ours
    pause_ordered: bool = False
    supplier_near: bool = False  # a live node has such weights, or is still making its model


class Mailbox:
    """Jobs and a frozen `Status` go to the trainer. Counts and the jobs' results come back."""

    def __init__(self, cpu_clock: Callable[[], float] = time.thread_time) -> None:
        self.cpu_clock = cpu_clock
        # The event loop adds jobs and wake-ups, and the trainer takes them.
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        # Not an Event: Ctrl-C in the trainer's thread can leave its lock held, which would block the loop.
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        # Written by the trainer's thread only.
        self.samples = 0
        self.cpu_seconds = 0.0  # spent on the node's jobs
        self.step_gain = 1.0  # optimizer steps per sample, as a multiple of what it would take alone
        self.inconsistent = False  # a job was interrupted, so the live model may be half changed
        self.steps = 0
        self.waited_steps = 0  # those that reached `max_lead`
        self._pulled_at = 0  # in steps
        self._idle = False
        self._away = False
        # Written by the event loop only.
        self.status = Status()
        self.max_lead = math.inf  # `step` waits once this many have passed without a pull
        self._rule: Rule | None = None
        self._wait_for_device: Callable[[], None] = lambda: None
        self._pause: Future[None] | None = None
        self._stops: deque[Exception] = deque()
        self.speed = 0.0
        self.step_seconds = 0.0
        self._seen = (0.0, 0, 0)  # the time, steps and samples at the last measurement
        self._last_step = (0.0, 0)
        self._gaps: deque[float] = deque(maxlen=5)

    # The trainer's side

    def step(self, samples: int, steps: int = 1) -> None:
        self.samples += samples
        self.steps += steps
        if self._rule:
            self._rule.stepped()
        if self._jobs:
            self.run_jobs()
        if self.steps - self._pulled_at >= self.max_lead:
            self.waited_steps += 1
            self._wait_for_pull()
        self.wait_while_paused()

    def wait_while_paused(self) -> None:
        """Also before a round's first step: a paused node copies the others, which would overwrite that."""
        pause = self._pause
        if pause:
            self.serve(pause)

    def note_pull(self) -> None:
        self._pulled_at = self.steps

    @property
    def lead(self) -> int:
        """The steps since the last pull. Any thread may ask."""
        return self.steps - self._pulled_at

    def _wait_for_pull(self) -> None:
        """Not as `idle`, as this wait is part of the training's speed."""
        while self.lead >= self.max_lead and not self._pause:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=_LEAD_POLL_SECONDS)
            self.run_jobs()

    def set_step_gain(self, gain: float) -> None:
        self.step_gain = gain

    def note_failure(self) -> None:
        """The trainer has raised. An optimizer that fails in its first step leaves half a state."""
        self.inconsistent |= not self.samples

    @property
    def paused(self) -> bool:
        """Whether `step` waits. Any thread may ask."""
        return self._pause is not None

    @property
    def is_away(self) -> bool:
        return self._away

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """For a trainer that knows it will not step for a while: peers then hear "busy" at once."""
        self._away = True
        try:
            self.run_jobs()
            yield
        finally:
            self._away = False

    def serve(self, until: Future[T]) -> T:
        """Runs jobs as they come, for a trainer that has nothing to do but wait for `until`."""
        until.add_done_callback(lambda _: self._wake.put(None))
        with self.idle():
            while not until.done():
                with contextlib.suppress(queue.Empty):
                    self._wake.get(timeout=0.5)
                self.run_jobs()
            self.run_jobs()
            return until.result()

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        """For a trainer that only waits, and runs each job as soon as it comes."""
        self._idle = True
        try:
            yield
        finally:
            self._idle = False

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        """Counts the block as the node's work. Its first copy would spin until the GPU has done the step."""
        self._wait_for_device()
        began = self.cpu_clock()
        yield
        self.cpu_seconds += self.cpu_clock() - began

    def run_jobs(self) -> None:
        while self._jobs:
            job, future = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    with self._timed():
                        result = job()
                    future.set_result(result)
                except BaseException:
                    self.inconsistent = True
                    future.set_exception(TrainerAwayError())
                    raise
        if self._stops:
            raise self._stops.popleft()

    # The event loop's side

    def publish(self, status: Status) -> None:
        self.status = status

    def follow_steps(self, rule: Rule) -> None:
        """Has the trainer call `rule.stepped` after each step."""
        self._rule = rule

    def set_device_wait(self, wait: Callable[[], None]) -> None:
        """Has the trainer call `wait` before each piece of work that it times."""
        self._wait_for_device = wait

    def limit_lead(self, steps: float) -> None:
        self.max_lead = steps

    def pause(self) -> None:
        """Keeps the trainer in its next `step`, running jobs, until `resume`."""
        self._pause = self._pause or Future()

    def resume(self) -> None:
        pause, self._pause = self._pause, None
        if pause:
            pause.set_result(None)

    def stop(self, error: Exception) -> None:
        """Raises it in the trainer's thread, at its next step or wherever it waits."""
        self._stops.append(error)
        self.submit(lambda: None)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.append((job, future))
        if self._idle or self.lead >= self.max_lead:
            self._wake.put(None)
        return future

    async def ask(self, job: Callable[[], T]) -> T:
        """The job's result, if the trainer starts on it within its usual time between steps."""
        future = self.submit(job)
        result = asyncio.wrap_future(future)
        timer = asyncio.get_running_loop().call_later(self.job_timeout, future.cancel)
        try:
            await asyncio.wait([result])
        finally:
            timer.cancel()
            future.cancel()
        if result.cancelled():
            raise TrainerAwayError
        return result.result()

    @property
    def job_timeout(self) -> float:
        return job_timeout_for(self.step_seconds)

    def present(self, now: float) -> bool:
        """Whether a job would be run soon. It would not during validation, say."""
        when, steps = self._last_step
        waiting = self._idle or self.lead >= self.max_lead
        return waiting or (not self._away and (self.steps != steps or now - when < self.job_timeout))

    def measure(self, now: float) -> None:
        """Works out `speed` and `step_seconds` from the counts."""
        steps, samples = self.steps, self.samples
        if steps != self._last_step[1] or self._idle:
            self._last_step = (now, steps)
        then, steps_then, samples_then = self._seen
        if self._idle or not steps_then:
            self._seen = (now, steps, samples)
        elif steps > steps_then and now - then >= _SPEED_WINDOW_SECONDS:
            self._seen = (now, steps, samples)
            self._gaps.append((now - then) / (steps - steps_then))
            self.step_seconds = min(statistics.median_low(self._gaps), _MAX_STEP_SECONDS)
            speed = (samples - samples_then) / (now - then)
            self.speed += (speed - self.speed) * (0.2 if self.speed else 1)


def job_timeout_for(step_seconds: float) -> float:
    return max(_MIN_JOB_TIMEOUT, 3 * min(step_seconds, _MAX_STEP_SECONDS))
