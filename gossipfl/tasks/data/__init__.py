"""The built-in data readers. Nothing here imports torch, so bad input is refused at once."""

from gossipfl.tasks.data.detect import open_source
from gossipfl.tasks.data.names import union_classes
from gossipfl.tasks.data.recipe import Column, Recipe, Scaling
from gossipfl.tasks.data.source import Data, Source
from gossipfl.tasks.data.split import Shard, Split, partition
from gossipfl.tasks.data.summary import agree

__all__ = [
    "Column",
    "Data",
    "Recipe",
    "Scaling",
    "Shard",
    "Source",
    "Split",
    "agree",
    "open_source",
    "partition",
    "union_classes",
]
