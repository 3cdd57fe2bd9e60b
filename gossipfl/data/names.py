"""How names of classes, columns and files are compared, ordered and shown."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from typing import Iterable, Sequence

MAX_SHOWN_CHARS = 60


def tidy(name: str) -> str:
    """Without padding, and with accents composed: macOS and Linux store the same name differently."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def caseless(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def fold(name: str) -> str:
    """Equal for two spellings that a person would call the same: "Cold." and "cold", or 1,5 and 1.5."""
    return re.sub(r"(?<=[^.\s])\.\Z", "", _one_decimal_mark(caseless(name)))


def _one_decimal_mark(text: str) -> str:
    return text.replace(",", ".") if re.fullmatch(r"-?[0-9]+,[0-9]+", text) else text


def column_key(name: str) -> str:
    """Like `fold`, and "Heart Rate" is "heart_rate"."""
    return _one_decimal_mark(caseless(name.replace("_", " "))) or name


def natural_key(name: str) -> tuple[list[tuple[int, str]], str]:
    # Digits are compared by length and then as text, since int() refuses very long numbers.
    pieces = re.split(r"([0-9]+)", name.casefold())
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else (0, p) for i, p in enumerate(pieces)], name


def union_classes(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """Every name once, in natural order: "2" before "10"."""
    return tuple(sorted({name for names in lists for name in names}, key=natural_key))


def name_hash(name: str) -> int:
    """The same on every machine and in every process, unlike hash()."""
    return int.from_bytes(hashlib.sha256(tidy(name).encode("utf-8", "replace")).digest()[:8], "big")


def quoted(text: str) -> str:
    """Text from a file, made safe for a one-line message."""
    shown = "".join(c if c.isprintable() else " " for c in text[:MAX_SHOWN_CHARS])
    return f'"{shown}..."' if len(text) > MAX_SHOWN_CHARS else f'"{shown}"'


def some(items: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def some_quoted(names: Iterable[str], most: int = 8) -> str:
    return some([quoted(name) for name in names], most)


def counted(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"
