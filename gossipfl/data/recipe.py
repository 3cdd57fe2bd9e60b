"""What defines a built-in model, apart from its weights and classes.

The JSON form is stored in model files for good: keys may be added, but never renamed or reinterpreted.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import asdict, dataclass, field
from typing import Dict, Tuple

import msgspec

from gossipfl.data.names import column_key, quoted
from gossipfl.errors import UsageError
from gossipfl.protocol.records import MAX_JSON_CHARS

SMALL_MODELS = ("cnn", "lenet", "linear", "mlp")
TABLE_MODELS = ("linear", "mlp")
WINDOW_MODEL = "conv1d"
TIMM = "timm/"  # begins the name of a pretrained model
CLASSIFY, REGRESS, ANOMALY = TASKS = ("classify", "regress", "anomaly")
MAX_WINDOW = 4096
MIN_IMGSZ, MAX_IMGSZ = 8, 640
MAX_COLUMNS = 4096
MAX_CATEGORIES = 256  # in one column
MAX_FEATURES = 16_384  # after one-hot encoding


@dataclass(frozen=True)
class Column:
    """One input column of a table model."""

    name: str  # its 1-based position, if the table has no header
    categories: tuple[str, ...] = ()  # in lower case; none for a column of numbers

    @property
    def width(self) -> int:
        return len(self.categories) or 1


@dataclass(frozen=True)
class Scaling:
    """One value per feature, and last for a regression's target. It is saved with the weights."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if not (all(map(math.isfinite, self.mean)) and all(0 < std < math.inf for std in self.std)):
            raise ValueError("its scaling holds impossible figures")


@dataclass(frozen=True)
class Recipe:
    """A built-in model's architecture and input format, on which the fleet agrees."""

    kind: str  # "images" or "table"
    model: str
    imgsz: int = 0
    channels: int = 0
    columns: tuple[Column, ...] = ()  # the model's inputs, in order
    # The training file's layout, which says what each cell is when `predict` gets rows with no header.
    label: str = ""
    file_columns: tuple[str, ...] = ()
    # These are in the JSON only where they differ from the default, so that earlier recipes stay equal.
    task: str = CLASSIFY
    window: int = 1  # consecutive rows in one input
    crop: float = 0.0  # the middle share of an image's shorter side that is used; 0 stretches all of it
    bicubic: bool = False

    @property
    def features(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def input_shape(self) -> tuple[int, ...]:
        if self.kind == "images":
            return (self.channels, self.imgsz, self.imgsz)
        return (self.window, self.features) if self.window > 1 else (self.features,)

    def to_json(self) -> str:
        fields: dict[str, object] = {"kind": self.kind, "model": self.model}
        if self.kind == "images":
            fields.update(imgsz=self.imgsz, channels=self.channels)
        else:
            fields.update(
                columns=[column.name for column in self.columns],
                categories={column.name: column.categories for column in self.columns if column.categories},
                label=self.label,
                file_columns=self.file_columns,
            )
        later = ("task", "window", "crop", "bicubic")
        fields.update(
            {key: getattr(self, key) for key in later if getattr(self, key) != getattr(Recipe, key)}
        )
        return json.dumps(fields, sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> Recipe:
        try:
            if len(text) > MAX_JSON_CHARS:
                raise ValueError(f"it is over {MAX_JSON_CHARS:,} characters long")
            fields = asdict(msgspec.json.decode(text, type=_Stored))
            categories = fields.pop("categories")
            fields["columns"] = tuple(Column(name, categories.get(name, ())) for name in fields["columns"])
            recipe = cls(**fields)
            recipe.check()
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise UsageError(
                f"The model's recipe is invalid: {error}. If a newer gossipfl made it, upgrade this one."
            ) from None
        return recipe

    def check(self) -> None:
        """Raises ValueError, with the reason as a clause."""
        if not re.fullmatch(rf"[a-z0-9_]{{1,64}}|{TIMM}\w{{1,64}}(\.[\w-]{{1,64}})?", self.model, re.ASCII):
            raise ValueError(f"{quoted(self.model)} is not a model's name")
        if self.task not in TASKS or not (1 <= self.window <= MAX_WINDOW and 0 <= self.crop <= 2):
            raise ValueError("its task, window or crop is unknown")
        if self.kind == "images":
            if (self.task, self.window) != (CLASSIFY, 1) or self.model == WINDOW_MODEL:
                raise ValueError("--task regress, --task anomaly and --window are for tables, not images")
            if not MIN_IMGSZ <= self.imgsz <= MAX_IMGSZ:
                raise ValueError(f"--imgsz must be from {MIN_IMGSZ} to {MAX_IMGSZ}, not {self.imgsz}")
            if self.channels not in ((1, 3) if self.model in SMALL_MODELS else (3,)):
                raise ValueError(f"{self.model} cannot take {self.channels} channels")
        elif self.kind == "table":
            self._check_table()
        else:
            raise ValueError(f"{quoted(self.kind)} is not a kind of data")

    def _check_table(self) -> None:
        if (self.window > 1) != (self.model == WINDOW_MODEL):
            raise ValueError(f"--window goes with --model {WINDOW_MODEL}, its default, and with no other")
        if self.model not in (*TABLE_MODELS, WINDOW_MODEL):
            raise ValueError(f"a table needs --model {' or '.join(TABLE_MODELS)}, not {self.model}")
        if not 1 <= len(self.columns) <= MAX_COLUMNS or len(self.file_columns) > MAX_COLUMNS:
            raise ValueError(f"a table must have from 1 to {MAX_COLUMNS:,} columns")
        names = [column.name for column in self.columns]
        if len(set(map(column_key, names))) < len(names):
            raise ValueError("two columns have the same name")
        if self.label in names or (
            self.file_columns and not {self.label, *names} <= {"", *self.file_columns}
        ):
            raise ValueError("its lists of columns disagree")
        for column in self.columns:
            if column.width > MAX_CATEGORIES:
                name = quoted(column.name)
                raise ValueError(f"column {name} has over {MAX_CATEGORIES} categories; pass --ignore {name}")
        if self.window > 1 and self.window * self.features > 8 * MAX_FEATURES:
            raise ValueError(f"a window would hold over {8 * MAX_FEATURES:,} values; lower --window")
        if self.features > MAX_FEATURES:
            raise ValueError(f"the columns make over {MAX_FEATURES:,} features; --ignore some text columns")


@dataclass(frozen=True)
class _Stored:
    """A recipe as its JSON holds it."""

    kind: str
    model: str
    imgsz: int = 0
    channels: int = 0
    columns: Tuple[str, ...] = ()
    categories: Dict[str, Tuple[str, ...]] = field(default_factory=dict)
    label: str = ""
    file_columns: Tuple[str, ...] = ()
    task: str = CLASSIFY
    window: int = 1
    crop: float = 0.0
    bicubic: bool = False
