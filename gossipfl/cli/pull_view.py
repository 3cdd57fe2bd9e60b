"""What `gossipfl pull` does and shows."""

from __future__ import annotations

import hashlib
import os
import shlex
from pathlib import Path

from gossipfl.cli import words
from gossipfl.cli.printing import say
from gossipfl.cli.versions_view import fetch_version
from gossipfl.errors import GossipError, UsageError
from gossipfl.options.definitions import NodeOptions
from gossipfl.remote.observer import Observer, observe
from gossipfl.remote.queries import FleetModel
from gossipfl.store.cache import is_state_folder
from gossipfl.store.files import write_atomically
from gossipfl.store.folder import MODEL, VERSIONS, model_file_at
from gossipfl.store.tensor_file import read_header


def show_pull(options: NodeOptions, output: Path, wanted: str | None) -> None:
    output = Path(os.path.expanduser(output))
    path = model_file_at(output) if output.suffix or os.path.lexists(output) else output / MODEL
    _check_output(path)
    fetched = observe(options, Observer.fetch_model) if wanted is None else fetch_version(options, wanted)
    builtin = bool(fetched.parse().recipe)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, fetched.data)
    except OSError as error:
        raise GossipError(f"Cannot write {path}: {error.strerror}.") from None
    sha256 = hashlib.sha256(fetched.data).hexdigest()
    say(f"Model    {path} ({words.size(len(fetched.data))}, sha256 {sha256[:12]})")
    say(f"From     {fetched.node}; {_stage(fetched)}, after {words.counted(fetched.work, 'sample')}")
    if builtin:
        threshold = fetched.version.figures().metrics.get("threshold") if fetched.version else None
        flag = f" --threshold {threshold:.6g}" if threshold else ""
        say(f"Next     gossipfl predict INPUT --model {shlex.quote(str(path))}{flag}")


def _stage(fetched: FleetModel) -> str:
    if fetched.version is None:
        return "not final"
    if fetched.current:
        return f"version {fetched.version.number}, which is current: the final model of its round"
    return f"version {fetched.version.number}, which is not current"


def _check_output(path: Path) -> None:
    """An earlier pull is replaced, but never a run's result or a file that is no model."""
    if path.name == MODEL and is_state_folder(path.parent):
        raise UsageError(f"{path} is where a run keeps its own result. Choose another --output.")
    if path.parent.name == VERSIONS and is_state_folder(path.parent.parent):
        raise UsageError(f"{path.parent} is where a run keeps its own versions. Choose another --output.")
    if os.path.lexists(path) and not _replaceable(path):
        raise UsageError(f"{path} exists and is not a model file. Choose another --output.")
    nearest = next(folder for folder in path.absolute().parents if os.path.exists(folder))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise UsageError(f"Cannot write {path}: {nearest} is not a folder that you may write to.")


def _replaceable(path: Path) -> bool:
    try:
        if not path.is_file() or not path.stat().st_size:  # an empty one, as mktemp makes it, will do
            return path.is_file()
        with path.open("rb") as file:
            return bool(read_header(file))
    except (OSError, ValueError):
        return False
