"""Every option, defined once. Its flag, keyword, variable and configuration key all follow from its name."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable

from gossipfl.net.transport import DEFAULT_PORT, Endpoint
from gossipfl.observe.logs import FORMATS, LEVELS
from gossipfl.options import parsers
from gossipfl.protocol.messages import MAX_MEMBERS

DEFAULT_BATCH = 64
TASKS = ("classify", "regress", "anomaly", "detect", "segment")


@dataclass(frozen=True)
class Definition:
    """How one option is parsed, and how `--help` shows it."""

    read: Callable[[Any], Any]
    metavar: str  # empty for a switch
    help: str
    repeatable: bool = False


def _option(default: Any, read: Callable[[Any], Any], metavar: str, help: str) -> Any:
    definition = Definition(read, metavar, help, repeatable=default == ())
    return field(default=default, metadata={"definition": definition}, repr=metavar != "KEY")


@dataclass(frozen=True)
class NodeOptions:
    """The options of every node, however it is started."""

    name: str = _option("default", parsers.fleet_name, "NAME", "The fleet's name.")
    project: Path = _option(Path("runs"), parsers.path, "DIR", "State and results go in DIR/NAME.")
    key: str | None = _option(None, parsers.text, "KEY", "The fleet key. Never a flag, so never in `ps`.")
    key_file: Path | None = _option(None, parsers.path, "FILE", "A file that holds the fleet key.")
    node: str | None = _option(
        None, parsers.short_text, "NAME", "This node's name; the host name by default."
    )
    port: int | None = _option(
        None,
        parsers.whole(0, 65535),
        "PORT",
        f"Where to listen; by default {DEFAULT_PORT}, or any if that is busy.",
    )
    interface: tuple[str, ...] = _option(
        (), parsers.several(parsers.text), "NAME", "Use only this network interface, by name or address."
    )
    peer: tuple[Endpoint, ...] = _option(
        (), parsers.several(parsers.endpoint), "HOST[:PORT]", "A node to contact, or a DNS name of many."
    )
    no_mdns: bool = _option(False, parsers.switch, "", "Neither announce nor look for nodes by multicast.")
    wait_for: int = _option(
        1, parsers.whole(1, MAX_MEMBERS), "N", "Hold training until N nodes, this one included, are present."
    )
    bits: int = _option(4, parsers.one_of(4, 8, 16, 32), "4|8|16|32", "Bits per weight in a dense exchange.")
    max_bandwidth: float | None = _option(
        None, parsers.bandwidth, "RATE", "The most this node sends: 20 (Mbit/s), 500kbit or 2MB/s."
    )
    local_batch_norm: bool = _option(
        False, parsers.switch, "", "Never hold BatchNorm layers at the fleet's statistics."
    )
    robust: bool = _option(
        False, parsers.switch, "", "Clip unusually large pulls, and set aside a peer that keeps causing them."
    )
    snapshots: int | None = _option(
        None, parsers.whole(1, 16), "N", "Good snapshots kept for a rollback; 3, or fewer of a large model."
    )
    snapshots_on: str = _option(
        "ram", parsers.one_of("ram", "disk", "gpu"), "ram|disk|gpu", "Where those snapshots are kept."
    )
    max_temperature: float = _option(
        90.0, parsers.amount(zero=True), "CELSIUS", "A Jetson pauses training above this; 0 never does."
    )
    timeout: float = _option(
        20.0, parsers.amount(), "SECONDS", "Give up a transfer that stalls for this long."
    )
    finish_timeout: float = _option(
        3600.0, parsers.amount(zero=True), "SECONDS", "The longest to wait for others after our own training."
    )
    stay: bool = _option(False, parsers.switch, "", "Keep serving the final model until interrupted.")
    watch: bool = _option(
        False, parsers.switch, "", "Stay, train again when data changes, and hold back a worse version."
    )
    min_interval: float = _option(
        60.0, parsers.amount(zero=True), "SECONDS", "Under --watch, open a round at most this often."
    )
    max_drop: float = _option(
        0.03, parsers.amount(zero=True, high=1), "SHARE", "Under --watch, the most that a score may fall."
    )
    keep_versions: int = _option(10, parsers.whole(1, 1000), "N", "Earlier versions that are kept.")
    on_version: str | None = _option(
        None, parsers.text, "COMMAND", "Run this for each new current version, named in GOSSIPFL_MODEL."
    )
    fresh: bool = _option(False, parsers.switch, "", "Set old state aside and start the fleet anew.")
    dashboard: bool = _option(False, parsers.switch, "", "Serve the dashboard, /metrics and health probes.")
    dashboard_host: str = _option(
        "127.0.0.1", parsers.text, "ADDRESS", "Where it listens. Any but loopback needs a token."
    )
    dashboard_port: int | None = _option(
        None, parsers.whole(0, 65535), "PORT", "Its port; by default 7480, or any if that is busy."
    )
    dashboard_token_file: Path | None = _option(None, parsers.path, "FILE", "A file that holds its token.")
    tensorboard: bool = _option(
        False, parsers.switch, "", "Write the metrics as TensorBoard event files too."
    )
    log_level: str = _option("info", parsers.one_of(*LEVELS), "|".join(LEVELS), "How much to log.")
    log_format: str = _option("text", parsers.one_of(*FORMATS), "|".join(FORMATS), "How to log.")
    crash_dumps: Path | None = _option(
        None, parsers.path, "DIR", "Write the node's state here after a crash."
    )
    crash_weights: bool = _option(False, parsers.switch, "", "Put the weights in a crash dump too.")


@dataclass(frozen=True)
class TaskOptions:
    """For `gossipfl run` only. They are defined here so that one configuration file serves `join` too."""

    data: Path | None = _option(
        None, parsers.path, "PATH", "A detection set, an image folder, an IDX folder, or CSV tables."
    )
    task: str | None = _option(
        None, parsers.one_of(*TASKS), "|".join(TASKS), "What to learn; by default, to classify or to detect."
    )
    window: int | None = _option(None, parsers.whole(1, 4096), "N", "Consecutive table rows in one input.")
    label: str | None = _option(None, parsers.text, "COLUMN", "A table's label column; the last by default.")
    ignore: tuple[str, ...] = _option(
        (), parsers.several(parsers.text), "COLUMN", "A table column to leave out."
    )
    classes: tuple[str, ...] | None = _option(
        None,
        parsers.several(parsers.text),
        "A,B,C",
        "The fleet's classes; by default, those present at the start.",
    )
    model: str | None = _option(
        None,
        parsers.text,
        "NAME",
        "cnn, mlp, linear, lenet, a torchvision or timm name, yolov8n.pt or the like, or a model file.",
    )
    epochs: float = _option(10.0, parsers.amount(), "N", "Passes over the whole fleet's data.")
    batch: int | None = _option(
        None,
        parsers.whole(1, 2**20),
        "N",
        f"Samples per step; up to {DEFAULT_BATCH}, or 16 for YOLO and timm.",
    )
    lr: float | None = _option(
        None,
        parsers.amount(),
        "RATE",
        "The peak learning rate; 0.05, 0.01 from given weights, or YOLO's own.",
    )
    imgsz: int | None = _option(None, parsers.whole(1, 4096), "PIXELS", "The size that images are scaled to.")
    device: str | None = _option(
        None, parsers.text, "DEVICE", "cpu, cuda or cuda:N; CUDA by default, if present."
    )
    seed: int = _option(0, parsers.whole(0, 2**32 - 1), "N", "Seeds the first weights and --split.")
    shard: str | None = _option(None, parsers.text, "I/N", "Take part I, from 0, of N parts of the data.")
    split: str | None = _option(
        None, parsers.text, "iid|dirichlet:A|classes:K", "How --shard divides classes."
    )
    no_augment: bool = _option(
        False, parsers.switch, "", "Neither crop, flip nor dim images for a timm model."
    )
    private: tuple[str, ...] = _option(
        (), parsers.several(parsers.text), "PATTERN", "Tensors that stay on this device, such as head.*."
    )
    personalise: bool = _option(
        False, parsers.switch, "", "Fine-tune each version on this device, and keep that too if it is better."
    )
    yolo: tuple[str, ...] = _option(
        (), parsers.assignments, "KEY=VALUE", "A setting for Ultralytics, such as mosaic=0."
    )
