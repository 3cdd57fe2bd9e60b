"""`gossipfl.join`: a node for a training loop that the user already has."""

from __future__ import annotations

import hashlib
import inspect
from types import TracebackType
from typing import Any, Callable, Iterable, Iterator, Mapping

from gossipfl.adapters.base import Adapter
from gossipfl.adapters.factory import adapt
from gossipfl.adapters.portable.arguments import (
    MAX_SAMPLES,
    NO_ROUND,
    class_names,
    not_running,
    round_arguments,
    sample_count,
)
from gossipfl.adapters.portable.batches import until_done
from gossipfl.adapters.portable.lightning_trainer import make_lightning_callback
from gossipfl.adapters.portable.metrics import MetricBuffer
from gossipfl.adapters.portable.sharing import Sharing
from gossipfl.adapters.portable.transformers_trainer import make_transformers_callback
from gossipfl.adapters.portable.user_scores import Scorer, scorer_of
from gossipfl.api.session import Session
from gossipfl.errors import GossipError, UsageError
from gossipfl.node.model.enrolment import Enrolment, Evaluation
from gossipfl.observe.logs import make_log
from gossipfl.options import parsers, resolving
from gossipfl.options.definitions import NodeOptions
from gossipfl.protocol.scores import Figures


def join(
    model: Any,
    optimizer: Any = None,
    *,
    samples: int,
    classes: Iterable[str] | None = None,
    data_id: str | None = None,
    epochs: float | None = None,
    pretrained: bool = False,
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
    max_lead: int | None = None,
    share: str = "all",
    private: Iterable[str] = (),
    state: Mapping[str, Any] | None = None,
    **options: Any,
) -> Node:
    """Trains `model` together with every node that holds the same key and name. Use it in a `with` block:

        with gossipfl.join(model, optimizer, samples=len(train_set)) as node:
            for x, y in loader:
                ...
                optimizer.step()
                node.step(len(x))

    Leaving the block waits for the fleet and puts its final weights in `model`. An exception saves a
    checkpoint and leaves at once.

    Args:
        model: A `torch.nn.Module`, or a dict of NumPy arrays. It is changed in place.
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
        options: Node options, such as `name`, `key`, `peer`, `wait_for`, `fresh` and `config`.
    """
    check_keywords(options)
    score = None if evaluate is None else scorer_of(evaluate, model)
    enrolment = enrolment_of(
        adapt(model, optimizer, Sharing(share, private, state)),
        samples,
        classes,
        data_id,
        epochs,
        pretrained,
        score,
        max_lead,
    )
    return Node(enrolment, resolving.resolve(NodeOptions, options), optimizer)


def transformers_callback(**arguments: Any) -> Any:
    """For Hugging Face's `Trainer(..., callbacks=[...])`. It takes the keyword arguments of `join`."""
    return make_transformers_callback(join, arguments)


def lightning_callback(**arguments: Any) -> Any:
    """For Lightning's `Trainer(callbacks=[...])`. It takes the keyword arguments of `join`."""
    return make_lightning_callback(join, arguments)


def check_keywords(options: Iterable[str]) -> None:
    resolving.check_keywords("join", options, inspect.getfullargspec(join).kwonlyargs)


def enrolment_of(
    adapter: Adapter,
    samples: Any,
    classes: Any,
    data_id: Any,
    epochs: Any,
    pretrained: Any,
    score: Scorer | None,
    max_lead: Any,
) -> Enrolment:
    """Checks the arguments of `join`."""
    return Enrolment(
        adapter,
        samples=_checked("samples", samples, parsers.whole(0, MAX_SAMPLES)),
        classes=class_names(classes),
        data_id=None if data_id is None else data_name(data_id),
        epochs=None if epochs is None else _checked("epochs", epochs, parsers.amount()),
        supplied=bool(pretrained),
        max_lead=None if max_lead is None else _checked("max_lead", max_lead, parsers.whole(1, 2**31)),
        evaluate=(lambda _classes: Evaluation(Figures(*score()))) if score else None,
    )


class Node:
    """This process's place in a fleet. Made by `join`; it runs inside its `with` block."""

    def __init__(self, enrolment: Enrolment, options: NodeOptions, optimizer: Any = None) -> None:
        self._enrolment, self._optimizer = enrolment, optimizer
        self._options, self._samples_held = options, enrolment.samples
        self._session: Session | None = None
        self._running = self._between_rounds = False
        self._failure: BaseException | None = None  # of `next_round`, which may have stopped half way
        self._round_began = 0  # at this count of samples
        self._figures = MetricBuffer()

    def __enter__(self) -> Node:
        if self._session:
            raise GossipError("This node has been used. Call join() again.")
        session = Session(self._options, make_log(self._options.log_level, self._options.log_format))
        try:
            session.enrol(self._enrolment)
        except BaseException as error:
            session.close(error)
            raise
        self._session, self._running = session, True
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        session, self._running = self._started(), False
        if error is not None or self._failure is not None:
            session.close(self._failure if error is None else error)
            return
        with session:
            self._end_training()
            session.finish()

    def step(self, n: int) -> None:
        """Counts `n` samples as trained and applies what has arrived.

        It waits for the network only with `max_lead`. It also waits during `gossipfl pause`, and on a Jetson
        above `max_temperature`. `gossipfl stop` makes it raise GossipError.
        """
        if not self._running:
            raise not_running("step", failed=self._failure is not None)
        if self._between_rounds:
            raise UsageError(NO_ROUND)
        self._started().step(sample_count(n))
        if self._figures.due:
            self._show_figures()

    def batches(self, loader: Iterable[Any], *, schedule: bool = True) -> Iterator[Any]:
        """Goes through `loader` again and again until the fleet's budget is spent, and calls `step` for you.

        With `schedule`, the optimizer's rate warms up and then falls with the fleet's progress, unless a
        scheduler or the loop sets it.
        """
        self._with_budget("batches()")
        session, optimizer = self._started(), self._optimizer if schedule else None
        return until_done(
            self,
            loader,
            optimizer,
            self._samples_held,
            lambda: session.samples_trained,
            lambda: session.lr,
            lambda text: session.log.warning("learning rate", detail=text),
        )

    def record(self, **figures: Any) -> None:
        """Shows figures of any name, such as `loss`, to the fleet, and in metrics.csv. It suits every step.

        Every two seconds, the mean of `loss` and the latest of each other figure are passed on.
        """
        if not self._running:
            raise not_running("record", failed=self._failure is not None)
        self._figures.add(figures)
        if self._figures.due:
            self._show_figures()

    def next_round(
        self, samples: int | None = None, data_id: str | None = None, timeout: float | None = None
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
            raise not_running("next_round", failed=self._failure is not None)
        samples, data_id, timeout = round_arguments(samples, data_id, timeout)
        session = self._started()
        try:
            self._end_training()
            begun = session.next_round(samples, None if data_id is None else data_name(data_id), timeout)
        except BaseException as error:
            self._failure, self._running = error, False
            raise
        self._between_rounds, self._round_began = not begun, session.samples_trained
        self._samples_held = self._samples_held if samples is None else samples
        return begun

    @property
    def peers(self) -> list[str]:
        """The names of the other live nodes that train this model."""
        return self._started().peers

    @property
    def progress(self) -> float:
        """The share of the fleet's budget that is spent, from 0 to 1."""
        return self._with_budget("progress").progress

    @property
    def done(self) -> bool:
        """Whether the fleet's budget is spent."""
        return self._with_budget("done").done

    def _end_training(self) -> None:
        session = self._started()
        self._show_figures()
        if not (session.samples_trained > self._round_began or session.done):
            session.log.warning("no steps", detail="Call node.step(len(x)) after each optimizer step.")

    def _show_figures(self) -> None:
        if figures := self._figures.take():
            self._started().record(figures)

    def _started(self) -> Session:
        if self._session is None:
            raise GossipError("The node has not started. Use `with gossipfl.join(...) as node:`.")
        return self._session

    def _with_budget(self, name: str) -> Session:
        if self._enrolment.epochs is None:
            raise UsageError(f"node.{name} needs a budget: pass epochs to join().")
        return self._started()


def data_name(data_id: object) -> str:
    """Of fixed length, and telling peers nothing: it may be a path."""
    return hashlib.sha256(str(data_id).encode(errors="replace")).hexdigest()[:32]


def _checked(name: str, value: Any, read: Callable[[Any], Any]) -> Any:
    try:
        return read(value)
    except ValueError as error:
        raise UsageError(f"{name} must be {error}, not {value!r:.60}.") from None
