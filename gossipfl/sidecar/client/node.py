"""`join` and its `Node`: all that the trainer sees."""

import contextlib
import math
import os
import queue
import time
from typing import Any, Dict, Iterable, Iterator, List, Mapping, Optional, Tuple

from gossipfl.adapters.portable.arguments import (
    NO_ROUND,
    check_no_optimizer,
    class_names,
    not_running,
    round_arguments,
    sample_count,
)
from gossipfl.adapters.portable.batches import until_done
from gossipfl.adapters.portable.lightning_trainer import make_lightning_callback
from gossipfl.adapters.portable.metrics import MetricBuffer
from gossipfl.adapters.portable.model import Model
from gossipfl.adapters.portable.sharing import (
    SHARE_ALL,
    Sharing,
    Unshared,
    check_model_kind,
    divide_arrays,
    divide_torch,
)
from gossipfl.adapters.portable.torch_arrays import is_torch_module
from gossipfl.adapters.portable.transformers_trainer import make_transformers_callback
from gossipfl.adapters.portable.user_scores import Scorer, scorer_of
from gossipfl.errors import GossipError, UsageError
from gossipfl.sidecar.client.commands import CommandHandler, say
from gossipfl.sidecar.client.connection import Reply, SidecarConnection
from gossipfl.sidecar.client.keras_model import KerasModel, is_keras_model
from gossipfl.sidecar.wire import HEARTBEAT_SECONDS, Message, Named, pack, socket_path

_LEAVE_SECONDS = 5.0  # for the sidecar's last snapshot, after an exception
_NO_SIDECAR = "The sidecar has not come back. The model holds this trainer's weights, NOT the fleet's."


def join(
    model: Any,
    optimizer: Any = None,
    *,
    samples: int,
    classes: Any = None,
    data_id: Optional[str] = None,
    epochs: Optional[float] = None,
    pretrained: bool = False,
    evaluate: Any = None,
    max_lead: Optional[int] = None,
    share: str = "all",
    private: Iterable[str] = (),
    state: Optional[Mapping[str, Any]] = None,
    socket: Any = None,
    sidecar_timeout: float = 60,
    **options: Any,
) -> "Node":
    """Trains `model` together with the sidecar's fleet. Use it in a `with` block.

    Leaving the block waits for the fleet and puts its final weights in `model`. An exception saves a
    checkpoint and leaves at once.

    Args:
        model: A `torch.nn.Module`, a Keras model, or a dict of NumPy arrays. It is changed in place.
        optimizer: One torch optimizer or a list of them, to be saved and resumed with the model.
        samples: How many training samples this node holds. It is the node's weight in averaging.
        classes: Class names in order. Nodes whose lists differ do not mix.
        data_id: The same text on nodes that hold the same data, which then counts once.
        epochs: Passes over the whole fleet's data. It enables `node.progress` and `node.done`.
        pretrained: The weights are not random, so no random start may displace them.
        evaluate: Takes the model and returns a dict of numbers, which score each version. `samples` in it is
            the count of held-out samples. With `watch=True`, a worse version is held back.
        max_lead: `step()` waits rather than take more steps than this without an exchange.
        share: "trainable" leaves frozen parameters out: they are never copied, sent or saved.
        private: Patterns of tensors that are saved here and never sent, such as ["head.*"].
        state: More objects to save and resume, each with a `state_dict`: {"ema": ema}.
        socket: The sidecar's socket. By default GOSSIPFL_SOCKET, or gossipfl.sock in the working folder.
        sidecar_timeout: How many seconds to wait for an absent sidecar, on entering and on leaving the block.
        options: Node options, such as `name`, `wait_for` and `fresh`. They override the sidecar's own.
    """
    if not (isinstance(sidecar_timeout, (int, float)) and sidecar_timeout > 0):
        raise UsageError(f"sidecar_timeout must be a number of seconds above 0, not {sidecar_timeout!r:.40}.")
    handler = CommandHandler(*_divided(model, optimizer, Sharing(share, private, state)))
    score = None if evaluate is None else scorer_of(evaluate, model)
    hello = {
        "model": handler.description(),
        "samples": samples,
        "classes": class_names(classes),
        "data_id": None if data_id is None else str(data_id),
        "epochs": epochs,
        "pretrained": bool(pretrained),
        "evaluates": score is not None,
        "max_lead": max_lead,
        "options": options,
    }
    return Node(handler, score, hello, os.path.abspath(socket_path(socket)), sidecar_timeout, optimizer)


def transformers_callback(**arguments: Any) -> Any:
    """For Hugging Face's `Trainer(..., callbacks=[...])`. It takes the keyword arguments of `join`."""
    return make_transformers_callback(join, arguments)


def lightning_callback(**arguments: Any) -> Any:
    """For Lightning's `Trainer(callbacks=[...])`. It takes the keyword arguments of `join`."""
    return make_lightning_callback(join, arguments)


class Node:
    """This process's place in a fleet. Made by `join`; it runs inside its `with` block."""

    _connection: SidecarConnection

    def __init__(
        self,
        handler: CommandHandler,
        score: Optional[Scorer],
        hello: Named,
        path: str,
        timeout: float,
        optimizer: Any,
    ) -> None:
        self._optimizer = optimizer
        self._handler = handler
        self._score = score
        self._hello = hello
        self._path = path
        self._timeout = timeout
        self._started = self._running = self._between_rounds = False
        self._failed = False  # in `next_round`, which may have stopped half way
        self._features: List[str] = []  # what the sidecar can do beyond the first release
        self._said = ""
        self._interrupted = False  # in the middle of a command, so the model may be half changed
        self._metrics = MetricBuffer()
        # What the sidecar is told, as running totals: a report that is skipped or lost changes nothing.
        self._steps = self._samples = 0
        self._cpu_seconds = 0.0
        self._published: Dict[str, Tuple[int, float]] = {}  # each metric's count and its latest value
        self._ending = ""
        self._round_request: Optional[Named] = None  # until it is answered
        self._round_requests = 0

    def __enter__(self) -> "Node":
        if self._started:
            raise GossipError("This node has been used. Call join() again.")
        self._connection = SidecarConnection(self._path, pack("hello", self._hello), self._report)
        self._started = True
        try:
            if self._await("ready") is None:
                raise GossipError(
                    f"No sidecar answers at {self._path}. Start `gossipfl sidecar` in that folder, "
                    "or give both sides the same GOSSIPFL_SOCKET."
                )
        except BaseException:
            self._connection.close()
            raise
        self._running = True
        return self

    def __exit__(self, kind: object, error: Optional[BaseException], trace: object) -> None:
        try:
            if error is None and not self._failed:
                self._finish()
            elif not self._interrupted:
                with contextlib.suppress(Exception):  # the caller's own error is the one to see
                    self._leave()
        finally:
            self._running = False
            self._connection.close()
            self._handler.release_statistics()

    def step(self, n: int) -> None:
        """Counts `n` samples as trained and applies what has arrived. Only `max_lead` makes it wait."""
        if not self._running:
            raise not_running("step", failed=self._failed)
        if self._between_rounds:
            raise UsageError(NO_ROUND)
        self._samples += sample_count(n)
        self._steps += 1
        self._handler.after_step()
        self._handle_pending()
        if self._metrics.due:
            self._publish_metrics()
        self._connection.report_soon()
        while self._handler.lead >= (self._connection.status.get("max_lead") or math.inf):
            self._handle_next()
        while self._connection.status.get("paused"):
            self._say_once("Training is paused, by heat or by an order. The sidecar's log says which.")
            self._handle_next()

    def batches(self, loader: Iterable[Any], *, schedule: bool = True) -> Iterator[Any]:
        """Goes through `loader` again and again until the fleet's budget is spent, and calls `step` for you.

        With `schedule`, the optimizer's rate warms up and then falls with the fleet's progress, unless a
        scheduler or the loop sets it.
        """
        self._with_budget("batches()")
        return until_done(
            self,
            loader,
            self._optimizer if schedule else None,
            self._hello["samples"],
            lambda: self._samples,
            lambda: self._status().get("lr", 0.0),
            say,
        )

    def record(self, **figures: Any) -> None:
        """Shows figures of any name, such as `loss`, to the fleet, and in metrics.csv. It suits every step.

        Every two seconds, the mean of `loss` and the latest of each other figure are passed on.
        """
        if not self._running:
            raise not_running("record", failed=self._failed)
        self._metrics.add(figures)
        if self._metrics.due:
            self._publish_metrics()
            self._connection.report_soon()

    def next_round(
        self, samples: Optional[int] = None, data_id: Optional[str] = None, timeout: Optional[float] = None
    ) -> bool:
        """Finishes the round, which puts the current version in the model, and waits for the next.

        Returns True when there is something to train, as this node's data or a peer's has changed. Returns
        False if there is nothing after `timeout` seconds; it may then be called again.

        Args:
            samples: How many training samples this node holds now. A small change costs a short round.
            data_id: A new one says that all of the data is new.
            timeout: It never cuts the finishing short.
        """
        if not self._running:
            raise not_running("next_round", failed=self._failed)
        samples, data_id, timeout = round_arguments(samples, data_id, timeout)
        self._require("next_round")
        data = {
            name: value for name, value in (("samples", samples), ("data_id", data_id)) if value is not None
        }
        self._round_requests += 1
        try:
            self._handle_pending()
            self._publish_metrics()
            self._round_request = {"id": self._round_requests, "timeout": timeout, **data}
            self._connection.report_soon()
            answer = self._await("round")
            if answer is None:
                raise GossipError(_NO_SIDECAR)
        except BaseException:
            self._failed, self._running = True, False
            raise
        finally:
            self._round_request = None
        self._hello.update(data)
        self._connection.hello = pack("hello", self._hello)
        self._between_rounds = not answer.fields["begun"]
        return not self._between_rounds

    @property
    def peers(self) -> List[str]:
        """The names of the other live nodes that train this model."""
        return list(self._status()["peers"])

    @property
    def progress(self) -> float:
        """The share of the fleet's budget that is spent, from 0 to 1."""
        status = self._with_budget("progress")
        if self._spent(status):
            return 1.0
        return float(min((status["others"] + self._samples) / status["budget"], 1) if status["budget"] else 0)

    @property
    def done(self) -> bool:
        """Whether the fleet's budget is spent."""
        return self._spent(self._with_budget("done")) or not self._hello["samples"]

    def _status(self) -> Named:
        if not self._started:
            raise GossipError("The node has not started. Use `with gossipfl.join(...) as node:`.")
        return self._connection.status

    def _with_budget(self, name: str) -> Named:
        if self._hello["epochs"] is None:
            raise UsageError(f"node.{name} needs a budget: pass epochs to join().")
        return self._status()

    def _require(self, feature: str) -> None:
        if feature not in self._features:
            raise UsageError(f"The sidecar at {self._path} is too old for {feature}. Upgrade its gossipfl.")

    def _spent(self, status: Named) -> bool:
        if self._between_rounds:
            return True
        if status["done_at"] is not None:
            return bool(self._samples >= status["done_at"])
        # The fleet waits for a peer to use its data. With no sidecar, word of that would never come.
        return not self._connection.connected and 0 < status["budget"] <= status["others"] + self._samples

    def _report(self) -> Named:
        return {
            "ending": self._ending,  # these two first, so that the counts which go with them are final
            "round": self._round_request,
            "steps": self._steps,
            "samples": self._samples,
            "rate": self._handler.learning_rate,
            "resets": self._handler.resets,
            "cpu_seconds": self._cpu_seconds,
            "figures": self._published,
        }

    def _publish_metrics(self) -> None:
        published = dict(self._published)  # the sending thread may be reading the old one
        for name, value in self._metrics.take().items():
            published[name] = (published[name][0] + 1 if name in published else 1, value)
        self._published = published

    def _finish(self) -> None:
        self._handle_pending()
        self._publish_metrics()
        self._ending = "finish"
        self._connection.report_soon()
        if self._await("end") is None:
            say(_NO_SIDECAR)

    def _leave(self) -> None:
        """Stays just long enough for the sidecar to take a last snapshot."""
        self._ending = "leave"
        self._connection.report_soon()
        deadline = time.monotonic() + _LEAVE_SECONDS
        while self._connection.connected and time.monotonic() < deadline:
            self._handle_next()

    def _await(self, kind: str) -> Optional[Message]:
        """Handles commands until one of `kind` comes. Returns None if the sidecar stays away."""
        began = time.monotonic()
        while True:
            message = self._handle_next(raising=True)
            if self._round_request:
                self._require("next_round")
            if message and message.kind == kind:
                return message
            silence = time.monotonic() - max(began, self._connection.heard_at)
            if not (message or self._connection.connected) and silence > self._timeout:
                return None
            if not self._connection.connected and silence > HEARTBEAT_SECONDS:
                self._say_once(f"Waiting for `gossipfl sidecar` at {self._path}.")
            elif self._connection.status.get("waiting"):
                self._say_once(f"Waiting for {self._connection.status['waiting']}.")

    def _handle_pending(self) -> None:
        for _ in range(self._connection.commands.qsize()):
            self._handle_next()

    def _handle_next(self, raising: bool = False) -> Optional[Message]:
        try:
            message, reply = self._connection.commands.get(timeout=0.1)
        except queue.Empty:
            return None
        if message.kind == "error" and raising:
            kinds: Dict[str, Any] = {"usage": UsageError, "keyword": TypeError}
            raise kinds.get(message.fields["type"], GossipError)(message.fields["text"])
        if message.kind == "ready":
            self._features = message.fields.get("features", [])
            if self._score:
                self._require("evaluate")
            if self._hello["max_lead"] is not None:
                self._require("max_lead")
            if self._hello["model"]["base"] or self._hello["model"]["has_local"]:
                self._require("sharing")
        if message.kind == "evaluate" and self._score and raising:  # its time is no cost of gossip
            metrics, samples = self._score()
            reply(pack("scores", {"metrics": metrics, "samples": samples}))
        self._interrupted = True
        self._handler.prepare(message)
        began = time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID)
        self._handle(message, reply)
        self._cpu_seconds += time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID) - began
        self._interrupted = False
        return message

    def _handle(self, message: Message, reply: Reply) -> None:
        kind, fields, _ = message
        self._handler.handle(message)
        if kind == "read":
            reply(pack("reading", {"id": fields["id"]}))
            reply(self._handler.state(message, samples=self._samples, under_way=self._running))
        elif kind in ("say", "error"):
            self._say_once(fields["text"])
        elif kind == "lost" and self._running and not self._ending:
            self._say_once("The sidecar is gone. Training goes on alone until it is back.")
        elif kind == "ready" and self._running:
            self._say_once("The sidecar is back.")

    def _say_once(self, text: str) -> None:
        if text != self._said:
            self._said = text
            say(text)


def _divided(model: Any, optimizer: Any, sharing: Sharing) -> Tuple[Model, Unshared]:
    if is_keras_model(model):  # first, as on torch it is a torch.nn.Module too
        check_no_optimizer(optimizer, "a Keras model")
        if sharing != SHARE_ALL:
            raise UsageError("A Keras model is shared whole: it takes no `share`, `private` or `state`.")
        return KerasModel(model), Unshared()
    check_model_kind(model, optimizer, "a torch.nn.Module, a Keras model or a dict of NumPy arrays")
    return (
        divide_torch(model, optimizer, sharing) if is_torch_module(model) else divide_arrays(model, sharing)
    )
