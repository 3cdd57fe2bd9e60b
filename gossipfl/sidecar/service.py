"""The sidecar's life: it is a node for each trainer that comes, until one has finished."""

from __future__ import annotations

import contextlib
import queue
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

from gossipfl.api.join import check_keywords, enrolment_of
from gossipfl.errors import GossipError, StoppedError, UsageError
from gossipfl.net.interfaces import check_interfaces
from gossipfl.node.model.resume import check_size
from gossipfl.observe.event_file import require_tensorboard
from gossipfl.observe.logs import Log, make_log
from gossipfl.options import resolving
from gossipfl.options.definitions import NodeOptions
from gossipfl.sidecar.connection import TrainerConnection, TrainerGoneError
from gossipfl.sidecar.listener import Listener
from gossipfl.sidecar.remote import RemoteModel
from gossipfl.sidecar.session import SidecarSession
from gossipfl.store import keys
from gossipfl.store.folder import StateFolder
from gossipfl.weights.layout import Layout

_SIGNAL_SECONDS = 0.5  # a signal that comes just before a wait is seen only after it


class _NextTrainerError(GossipError):
    """Ends `--stay` when the next trainer connects."""


class Sidecar:
    """What `gossipfl sidecar` runs: it listens, and starts a node for one trainer at a time."""

    def __init__(self, socket: Path, options: NodeOptions) -> None:
        """Finds what is wrong with the options now, and not when the first trainer comes."""
        check_interfaces(options.interface)
        if options.tensorboard:
            require_tensorboard()
        self._options = replace(options, stay=options.stay or options.watch)
        self._socket = socket
        self._log: Log = make_log(options.log_level, options.log_format)
        key, made = resolving.fleet_key(options, make=True)
        self.new_key = key if made else None
        if made:
            detail = "Other devices need it as GOSSIPFL_KEY. `gossipfl key` prints it."
            self._log.info("key made", path=str(keys.default_key_file()), detail=detail)
        StateFolder(options.project / options.name).close()

    def run(self) -> None:
        """Signals strike this thread, which shares no lock with the node, and are passed on from here.

        A KeyboardInterrupt can come between any two instructions. Inside an `Event` or a `Future` it may
        leave the lock held, and the event loop would then block for ever at its next job.
        """
        errors: list[BaseException | None] = []
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()  # written in C, so it cannot be left half way

        def serve() -> None:
            try:
                self._serve_trainers(listener)
                errors.append(None)
            except BaseException as error:
                errors.append(error)
            ended.put(None)

        def wait() -> None:
            while not errors:
                with contextlib.suppress(queue.Empty):
                    ended.get(timeout=_SIGNAL_SECONDS)

        with contextlib.closing(Listener(self._socket, self._log)) as listener:
            threading.Thread(target=serve, name="gossipfl-serve", daemon=True).start()
            try:
                wait()
            except KeyboardInterrupt:
                listener.interrupt()
                wait()  # a second one ends this
        if errors[0]:
            raise errors[0]

    def _serve_trainers(self, listener: Listener) -> None:
        while True:
            try:
                self._log.info("waiting for a trainer", socket=str(self._socket))
                connection = listener.next_trainer()
            except KeyboardInterrupt:
                return
            try:
                self._serve(connection, listener)
                return
            except TrainerGoneError as error:
                self._log.warning("trainer gone", detail=f"{error} The next one resumes the run.")
            except _NextTrainerError:
                pass
            except StoppedError as error:
                connection.refuse(error)
                raise
            except GossipError as error:
                event = "trainer refused" if isinstance(error, UsageError) else "run failed"
                self._log.error(event, detail=str(error))
                connection.refuse(error)
            finally:
                connection.close()

    def _serve(self, connection: TrainerConnection, listener: Listener) -> None:
        hello, model = connection.hello, RemoteModel(connection)
        try:
            check_keywords(hello.options)
        except TypeError as error:
            connection.refuse(error)
            raise UsageError(str(error)) from None
        options = _overridden(self._options, hello.options)
        enrolment = enrolment_of(
            model,
            hello.samples,
            hello.classes,
            hello.data_id,
            hello.epochs,
            hello.pretrained,
            connection.score if hello.evaluates else None,
            hello.max_lead,
        )
        check_size(Layout(model.specs, enrolment.classes))  # before the trainer copies it
        session = SidecarSession(connection, model, options, make_log(options.log_level, options.log_format))

        def stay_until_next_trainer() -> None:
            if options.stay:
                listener.when_one_arrives(lambda: session.interrupt(_NextTrainerError()))

        with session:
            session.begin(enrolment)
            self._options = replace(self._options, fresh=False)  # or a restart would set its own run aside
            self._log.info("trainer joined", samples=enrolment.samples, tensors=len(model.specs))
            session.train()
            session.end(stay_until_next_trainer)


def _overridden(options: NodeOptions, keywords: Mapping[str, Any]) -> NodeOptions:
    if keywords.get("config"):
        raise UsageError("The sidecar reads the configuration file: start it with --config.")
    if keywords.get("on_version") is not None:
        raise UsageError(
            "A trainer cannot set on_version, a shell command: start the sidecar with --on-version."
        )
    given = resolving.resolve(NodeOptions, keywords)
    names = {name for name, value in keywords.items() if value is not None} - {"config"}
    if names & {"key", "key_file"}:  # two spellings of one setting
        names |= {"key", "key_file"}
    return replace(options, **{name: getattr(given, name) for name in names})
