"""What `gossipfl run` shows: a few opening lines, a progress bar on a terminal, and a closing summary."""

from __future__ import annotations

import contextlib
import shlex
import sys
import time
from collections import deque

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from gossipfl.api.session import Session
from gossipfl.cli import streams, words
from gossipfl.cli.score_lines import MAX_NAMED, score_lines
from gossipfl.node.reports.outcome import Outcome
from gossipfl.observe.logs import printable
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.scores import baseline
from gossipfl.protocol.verdict import deciding_metric, lower_is_better
from gossipfl.tasks.callbacks import RunCallbacks, TrainingLoop
from gossipfl.weights.layout import listing

_FRAMES_PER_SECOND = 4
_PER_DEVICE_FLAGS = ("--node", "--port", "--interface", "--device", "--project")
_BRIEFLY_NAMED = 4  # devices and classes
_RATE_FRAMES = 30 * _FRAMES_PER_SECOND


class RunView(RunCallbacks):
    """Displays a run. Log lines go through it, so that they appear above the progress bar."""

    def __init__(self, options: NodeOptions) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._with_bar = sys.stderr.isatty() and options.log_format == "text"
        self._live: Live | None = None
        self._history: deque[tuple[float, float]] = deque(maxlen=_RATE_FRAMES)
        self._builtin = self._summarised = False

    def __enter__(self) -> RunView:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_bar()
        streams.flush_or_discard(sys.stdout)  # the result is in the files, so the run has not failed

    def write_log(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed terminal is no reason to stop the node
            if self._live:
                self._console.print(Text.from_ansi(line), soft_wrap=True)
            else:
                sys.stderr.write(f"{line}\n")
                sys.stderr.flush()

    def say(self, topic: str, text: str) -> None:
        self._builtin |= topic == "Data"
        with contextlib.suppress(OSError):
            print(f"{topic:9}{printable(text)}".rstrip(), flush=True)

    def on_open(self, session: Session) -> None:
        if session.new_key and sys.stdout.isatty():  # never into a file or a pipe, which may be a log
            self.say("Key", "A new one was made. On every other device, run:")
            self.say("", f"export GOSSIPFL_KEY={session.new_key.text}; gossipfl {_for_others(sys.argv[1:])}")

    def on_train_start(self, session: Session, loop: TrainingLoop) -> None:
        self._stop_bar()  # the last round's, which shows the last loop
        self._history.clear()
        if self._with_bar:
            self._live = Live(
                console=self._console,
                get_renderable=lambda: self._bar(session, loop),
                refresh_per_second=_FRAMES_PER_SECOND,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            with contextlib.suppress(OSError):
                self._live.start()

    def on_finish(self, session: Session, outcome: Outcome) -> None:
        """A node that watches says in full where its model is only once, and then adds to its log."""
        self._stop_bar()
        self.say("", "")
        brief = session.options.watch and self._summarised
        if brief:
            self._say_version(outcome, _BRIEFLY_NAMED)
        else:
            self._say_learned(outcome)
            self._say_version(outcome, MAX_NAMED)
            self._say_work(outcome)
        self._say_warnings(session, outcome)
        if not brief:
            self._say_model(session, outcome)
        self._summarised = True

    def _say_learned(self, outcome: Outcome) -> None:
        count = len(outcome.classes)
        classes = f"{count} class{'es' * (count > 1)}; " if count else ""
        where = "data that was trained on" if outcome.current.figures().seen else "held-out data"
        scores = f"{words.scores(outcome.metrics)} on {where}"
        self.say("Learned", classes + (scores if outcome.metrics else "not scored, as no data is held out"))

    def _say_version(self, outcome: Outcome, most: int) -> None:
        current = outcome.current
        verb = "is" if current.sha256 == outcome.published.sha256 else "stays"
        self.say("Version", f"{current.number} {verb} current (sha256 {current.sha256[:12]})")
        for topic, text in score_lines(current, most):
            self.say(topic, text)

    def _say_work(self, outcome: Outcome) -> None:
        totals = outcome.totals
        self.say(
            "Work",
            f"{totals.samples_trained:,} of the fleet's {outcome.fleet_samples_trained:,} samples in "
            f"{words.duration(totals.seconds)}; {words.counted(totals.exchanges, 'exchange')}, "
            f"{words.size(totals.bytes_sent)} sent",
        )

    def _say_warnings(self, session: Session, outcome: Outcome) -> None:
        published = outcome.published
        if published.sha256 != outcome.model_sha256:
            self.say("Warning", f"Version {published.number} is held back. {published.worse}")
            self.say("", f"If it is right after all: gossipfl rollback {published.number}")
        elif published.worse and not published.held_back:
            self.say("Warning", f"Version {published.number} is worse than the last. {published.worse}")
            self.say("", "To return to the last one: gossipfl rollback")
        figures = outcome.current.figures()
        for name, guessed in list(baseline(figures).items())[:1]:
            if (figures.metrics[name] - guessed) * (-1 if lower_is_better(name) else 1) <= 0:
                self.say(
                    "Warning", "The model is no better than always guessing. Check --label and the data."
                )
        if outcome.missing:
            places = [f"{count:,} samples of {node}" for node, count in outcome.missing.items()]
            self.say("Warning", f"Version {published.number} lacks {listing(places, quoted=False)}.")
        if outcome.rollbacks:
            self.say("Warning", f"Training diverged {words.counted(outcome.rollbacks, 'time')}. Lower --lr.")
        if session.on_cpu:
            self.say("Warning", f"This Jetson trained on its CPU: {session.on_cpu.with_fix}")
        if outcome.left_early:
            self.say("Warning", "This is not the fleet's final model. Run the same command again to get it.")

    def _say_model(self, session: Session, outcome: Outcome) -> None:
        folder, options = session.folder, session.options
        peers, model = outcome.agreed_with, folder.shown / folder.model.name
        shared = f"the same on {listing(peers, quoted=False)}" if peers else "only here"
        self.say("Model", f"{model} (sha256 {outcome.model_sha256[:12]}, {shared})")
        if "mAP50" in outcome.metrics and folder.best.exists():
            self.say("", f"{folder.shown / folder.best.relative_to(folder.path)}, for the `yolo` command")
        alone = not (peers or outcome.totals.exchanges or len(outcome.current.work) > 1)
        if alone and not (outcome.left_early or options.no_mdns or options.stay or options.watch):
            self.say("Note", "No other node took part. To train together, start each with --watch.")
        if self._builtin:
            self.say("Next", f"gossipfl predict INPUT --model {shlex.quote(str(folder.shown))}")

    def _stop_bar(self) -> None:
        live, self._live = self._live, None
        if live:
            with contextlib.suppress(OSError):
                live.stop()

    def _bar(self, session: Session, loop: TrainingLoop) -> RenderableType:
        if session.resting:
            return Group()
        progress, metrics = session.progress, loop.metrics
        facts = [f"{progress:4.0%}", words.counted(len(session.peers), "peer")]
        if "loss" in metrics:
            facts.append(f"loss {metrics['loss']:.3f}")
        if score := deciding_metric([name for name in metrics if name != "loss"]):
            facts.append(printable(words.scores({score: metrics[score]})))
        if session.done:
            facts.append(
                f"waiting for {printable(session.waiting_for)}" if session.waiting_for else "finishing"
            )
        elif session.paused:
            facts.append("paused until `gossipfl resume`" if session.pause_ordered else "paused to cool down")
        else:
            facts.append(self._time_left(progress))
        if session.on_cpu:
            facts.append("ON THE CPU")
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(total=1, completed=progress, width=20), Text("  ".join(facts), no_wrap=True))
        return row

    def _time_left(self, progress: float) -> str:
        if self._history and progress < self._history[-1][1]:  # new data has enlarged the budget
            self._history.clear()
        self._history.append((time.monotonic(), progress))
        (then, earlier), (now, _) = self._history[0], self._history[-1]
        if progress <= earlier or now - then < 1:
            return ""
        return f"{words.duration((1 - progress) * (now - then) / (progress - earlier))} left"


def _for_others(arguments: list[str]) -> str:
    """The command line to run on other devices: ours, without the per-device flags."""
    kept: list[str] = []
    rest = iter(arguments)
    for word in rest:
        flag, joined, value = word.partition("=")
        if flag in (*_PER_DEVICE_FLAGS, "--shard"):
            value = value if joined else next(rest, "")
            kept += [flag, f"I/{value.rpartition('/')[2]}"] if flag == "--shard" else []
        else:
            kept.append(word)
    return shlex.join(kept)
