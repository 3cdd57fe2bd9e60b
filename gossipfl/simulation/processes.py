"""Starting and killing a simulation's node processes, and merging the events that they report."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Dict

import msgspec

from gossipfl.errors import GossipError, UsageError

_MAX_WARNINGS = 20


class Plan(msgspec.Struct, frozen=True):
    """What one process is to run. The options are given by name."""

    node: Dict[str, Any]
    task: Dict[str, Any]
    task_file: str = ""
    step_seconds: float = 0.0  # the least that a step takes, for a run that is to be watched


class Event(msgspec.Struct, frozen=True):
    """One line from a process."""

    kind: str  # training, progress, warning, finished, refused or failed
    progress: float = 0.0
    peers: int = 0
    metrics: Dict[str, float] = {}
    text: str = ""  # the model's hash, or the warning or error
    seen: bool = False  # the metrics are of samples that were trained on


class Processes:
    """Owns the processes, by name. Each logs to a file in `folder`."""

    def __init__(self, folder: Path, threads: int) -> None:
        self.warnings: dict[str, None] = {}  # of all the nodes, each once and in order
        self.seen = False  # some node has scored samples that it trained on
        self._folder = folder
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._finished: set[str] = set()
        self._lines: queue.Queue[tuple[str, subprocess.Popen[bytes], bytes]] = queue.Queue()
        ours = ("GOSSIPFL_", "WORLD_SIZE")
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        self._env["OMP_NUM_THREADS"] = str(threads)

    def prepare(self, name: str) -> None:
        """Starts a process that only imports torch, which on a slow board may outlast a short run."""
        with self._log_file(name).open("a") as log:
            process = self._running[name] = subprocess.Popen(
                [sys.executable, "-m", "gossipfl.simulation.node"],
                env=self._env,
                stdin=subprocess.PIPE,  # a node ends when this closes, even if we are killed
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )
        threading.Thread(target=self._read, args=(name, process), daemon=True).start()

    def start(self, name: str, plan: Plan) -> None:
        if name not in self._running:
            self.prepare(name)
        pipe = self._running[name].stdin
        assert pipe
        with contextlib.suppress(OSError):  # if it has died, `next_event` says why
            pipe.write(msgspec.json.encode(plan, enc_hook=str) + b"\n")

    def kill(self, name: str) -> None:
        process = self._running.pop(name)
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)  # with its loader's workers
        process.wait()

    def close(self) -> None:
        for name in list(self._running):
            self.kill(name)

    def next_event(self, timeout: float | None) -> tuple[str, Event]:
        """Raises a node's error, or GossipError if there is no event in time."""
        while True:
            try:
                name, process, line = self._lines.get(timeout=timeout)
            except queue.Empty:
                raise GossipError(
                    "The nodes have not met. A firewall may block multicast on loopback."
                ) from None
            if self._running.get(name) is not process or (name in self._finished and not line):
                continue
            if not line:
                last_line = self._log_file(name).read_text(errors="replace").strip().splitlines()[-1:]
                killed = " It was killed, as when memory runs out." * (process.wait() == -signal.SIGKILL)
                raise GossipError(f"The node {name} ended early.{killed} {' '.join(last_line)}")
            event = msgspec.json.decode(line, type=Event)
            if event.kind in ("refused", "failed"):
                raise (UsageError if event.kind == "refused" else GossipError)(event.text)
            if event.kind == "warning":
                if len(self.warnings) < _MAX_WARNINGS:
                    self.warnings[event.text] = None
                continue
            if event.kind == "finished":
                self.seen |= event.seen
                self._finished.add(name)
            return name, event

    def _read(self, name: str, process: subprocess.Popen[bytes]) -> None:
        for line in process.stdout or ():
            self._lines.put((name, process, line))
        self._lines.put((name, process, b""))

    def _log_file(self, name: str) -> Path:
        return self._folder / f"{name}.log"
