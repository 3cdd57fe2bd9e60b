"""One node of a simulation: an ordinary run that reports in JSON lines. Its plan comes on standard input."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from gossipfl.api.session import Session
from gossipfl.errors import GossipError, UsageError
from gossipfl.node.reports.outcome import Outcome
from gossipfl.observe.logs import Log, make_log
from gossipfl.options.definitions import NodeOptions, TaskOptions
from gossipfl.options.resolving import resolve
from gossipfl.simulation.processes import Event, Plan
from gossipfl.tasks.callbacks import RunCallbacks, TrainingLoop
from gossipfl.tasks.run import run
from gossipfl.tasks.torch_import import require_torch

_REPORT_SECONDS = 0.25


class _NothingToTrainError(GossipError):
    """A node that is alone has an empty share of the data."""


class _Reporter(RunCallbacks):
    """Sends a run's events to the parent process, and slows it to the plan's pace."""

    def __init__(self, pipe: BinaryIO, plan: Plan) -> None:
        self._pipe, self._plan = pipe, plan
        self._session: Session | None = None
        self._stepped_at = self._reported_at = time.monotonic()

    def on_train_start(self, session: Session, loop: TrainingLoop) -> None:
        if self._session:
            return  # a newcomer has sent this node back to training
        self._session = session
        if session.done and session.options.no_mdns:
            raise _NothingToTrainError
        self.report("training", metrics=loop.evaluate() if self._plan.step_seconds else {})

    def on_step(self) -> None:
        time.sleep(max(self._stepped_at + self._plan.step_seconds - time.monotonic(), 0))
        self._stepped_at = time.monotonic()
        if self._stepped_at - self._reported_at > _REPORT_SECONDS:
            self._reported_at = self._stepped_at
            self.report("progress")

    def on_finish(self, session: Session, outcome: Outcome) -> None:
        figures = outcome.current.figures()
        self.report("finished", metrics=figures.metrics, text=outcome.model_sha256, seen=figures.seen)

    def passing_on_warnings(self, log: Log) -> Log:
        """The log's file is deleted with the simulation's folder."""
        write = log.warning

        def warning(event: str, **fields: Any) -> None:
            write(event, **fields)
            self.report("warning", text=f"{event}: {fields['detail']}" if fields.get("detail") else event)

        log.warning = warning
        return log

    def report(self, kind: str, **fields: Any) -> None:
        session = self._session
        event = Event(
            kind, session.progress if session else 0.0, len(session.peers) if session else 0, **fields
        )
        self._pipe.write(msgspec.json.encode(event) + b"\n")


def _end_with_parent() -> None:
    while os.read(0, 1):  # not sys.stdin, whose lock a loader's forked worker would wait for
        pass
    os._exit(1)


def _warm_up() -> None:
    """The first optimizer imports much more of torch."""
    require_torch()
    import torch

    torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)


def main() -> None:
    pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what a task file prints goes to the log
    with contextlib.suppress(GossipError):  # the run says why
        _warm_up()
    if not (line := sys.stdin.readline()):
        return
    threading.Thread(target=_end_with_parent, daemon=True).start()
    plan = msgspec.json.decode(line, type=Plan)
    reporter, task_file = _Reporter(pipe, plan), Path(plan.task_file) if plan.task_file else None
    try:
        node, task = resolve(NodeOptions, plan.node), resolve(TaskOptions, plan.task)
        run(task_file, node, task, reporter.passing_on_warnings(make_log("info", "text")), reporter)
    except _NothingToTrainError:
        reporter.report("finished")
    except GossipError as error:
        reporter.report("refused" if isinstance(error, UsageError) else "failed", text=str(error))


if __name__ == "__main__":
    main()
