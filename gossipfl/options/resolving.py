"""Finding each option's value: flags and keywords win, then variables, then the configuration file."""

from __future__ import annotations

import dataclasses
import difflib
import os
import re
import sys
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, TypeVar

from gossipfl.errors import UsageError
from gossipfl.observe.logs import printable
from gossipfl.options import parsers
from gossipfl.options.definitions import Definition, NodeOptions, TaskOptions
from gossipfl.options.torchrun import under_torchrun
from gossipfl.store import keys
from gossipfl.store.files import decode_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Options = TypeVar("Options", NodeOptions, TaskOptions)
MAX_CONFIG_BYTES = 2**20


class NoKeyError(UsageError):
    """No key was given, and this user has none."""


def definitions(kind: type[Options]) -> dict[str, Definition]:
    return {field.name: field.metadata["definition"] for field in dataclasses.fields(kind)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "GOSSIPFL_" + name.upper()


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def check_keywords(function: str, given: Iterable[str], arguments: Iterable[str] = ()) -> None:
    """Refuses a keyword that is no node option. It may be a typo for one of the function's `arguments`."""
    known = [*definitions(NodeOptions), "config"]
    for name in given:
        if name not in known:
            raise TypeError(f'{function}() has no option "{name}".{suggestion(name, [*known, *arguments])}')


def resolve(kind: type[Options], given: Mapping[str, Any], *, flags: bool = False) -> Options:
    """`given` holds flags or keywords, with None for those not given, and perhaps `config`."""
    config = _variables(["config"]).get("config")
    if given.get("config"):
        config = (flag("config") if flags else "config", given["config"])
    layers = [
        {name: (flag(name) if flags else name, value) for name, value in given.items() if value is not None},
        _variables(definitions(kind)),
        _config_file(_read(parsers.path, *config)) if config else {},
    ]
    chosen: dict[str, tuple[str, Any]] = {}
    for layer in reversed(layers):
        if "key" in layer or "key_file" in layer:  # two spellings of one setting
            chosen = {name: entry for name, entry in chosen.items() if name not in ("key", "key_file")}
        chosen.update(layer)

    found: dict[str, Any] = {}
    for name, definition in definitions(kind).items():
        if name in chosen:
            origin, value = chosen[name]
            if name == "key":
                found[name] = keys.parse_key(
                    str(value), "the `key` argument" if origin == name else origin
                ).text
            else:
                found[name] = _read(definition.read, origin, value)
    options = kind(**found)
    if isinstance(options, NodeOptions):
        return under_torchrun(options, found)  # type: ignore[return-value]
    return options


def fleet_key(options: NodeOptions, *, make: bool) -> tuple[keys.AnyKey, bool]:
    """The key in force, and whether it was made just now."""
    if options.key:
        return keys.parse_key(options.key, "the options"), False
    if options.key_file:
        return keys.read_key(options.key_file), False
    if make:
        return keys.read_or_make_key(keys.default_key_file())
    if not keys.default_key_file().exists():
        raise NoKeyError(
            "There is no fleet key here. Set GOSSIPFL_KEY to what `gossipfl key` prints on a node."
        )
    return keys.read_key(keys.default_key_file()), False


def _read(read: Callable[[Any], Any], origin: str, value: Any) -> Any:
    try:
        return read(value)
    except ValueError as error:
        raise UsageError(f"{origin} must be {error}, not {value!r:.80}.") from None


def _variables(names: Iterable[str]) -> dict[str, tuple[str, Any]]:
    # An env file saved on Windows leaves a carriage return at the end of every value.
    texts = {name: os.environ.get(variable(name), "").strip() for name in names}
    found = {name: (variable(name), text) for name, text in texts.items() if text}
    # Kubernetes sets GOSSIPFL_PORT=tcp://... for a Service of that name.
    if "port" in found and "://" in found["port"][1]:
        del found["port"]
    return found


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the configuration file {path}: {error.strerror}.") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise UsageError(f"The configuration file {path} is over {MAX_CONFIG_BYTES // 2**20} MiB.")
    text = re.sub("\r+\n?", "\n", decode_text(data, path))
    try:
        table = tomllib.loads(text)
        repr(table)  # error messages quote values, so one that Python cannot print must fail here
    except (ValueError, RecursionError) as error:
        hint = " It holds a no-break space; type a plain one." if "\xa0" in text else ""
        raise UsageError(f"The configuration file {path} is not valid TOML: {error!s:.200}.{hint}") from None
    return table


def _config_file(path: Path) -> dict[str, tuple[str, Any]]:
    known = {**definitions(NodeOptions), **definitions(TaskOptions)}
    found = {}
    for key, value in _read_toml(path).items():
        name = key.replace("-", "_").lower()
        if name not in known:
            raise UsageError(
                f'The configuration file {path} has an unknown key "{printable(key[:80])}".'
                + suggestion(name, known)
            )
        if name in found:
            raise UsageError(f"The configuration file {path} sets {name} twice.")
        if known[name].read is parsers.path and isinstance(value, str) and value and "\0" not in value:
            value = path.parent / os.path.expanduser(value)
        found[name] = (f"{key} in {path}", value)
    return found
