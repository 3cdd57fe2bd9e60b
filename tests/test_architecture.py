"""The package's import order, and the three rules of the node's design."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Imports point down this list. Packages on one line do not import each other.
LAYERS = """
    cli
    demo
    simulation
    tasks
    data
    doctor sidecar
    api
    node
    remote
    options
    adapters
    net
    observe
    store
    device
    learning
    protocol
    weights
    errors
"""
LEVELS = {name: level for level, line in enumerate(LAYERS.strip().split("\n")) for name in line.split()}


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).replace(".__init__", "")


TREES = {module_name(file): ast.parse(file.read_bytes()) for file in sorted(ROOT.glob("gossipfl/**/*.py"))}


def imports(module):
    """Also those inside functions and under TYPE_CHECKING."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)


def within(*packages):
    return [name for name in TREES if f"{name}.".startswith(tuple(f"gossipfl.{each}." for each in packages))]


def nodes(modules, kind):
    return [(name, node) for name in modules for node in ast.walk(TREES[name]) if isinstance(node, kind)]


def called(call):
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


def test_imports_point_down_the_layers():
    assert {name.split(".")[1] for name in TREES if "." in name} - {"__main__"} == set(LEVELS)
    for module in within(*LEVELS):
        ours = module.split(".")[1]
        for theirs in {name.split(".")[1] for name in imports(module) if name.startswith("gossipfl.")}:
            assert theirs == ours or LEVELS[theirs] > LEVELS[ours], f"{module} imports {theirs}"


def test_no_modules_import_each_other_in_a_circle():
    left = {module: set(imports(module)) - {module} for module in TREES}
    while leaves := [module for module, needs in left.items() if not needs & left.keys()]:
        for module in leaves:
            del left[module]
    assert not left


@pytest.mark.parametrize(
    ("packages", "banned"),
    [
        (
            ("protocol", "weights", "learning"),
            {"asyncio", "aiohttp", "socket", "zeroconf", "time", "threading"},
        ),
        (LEVELS.keys() - {"tasks", "simulation", "adapters", "doctor"}, {"torch"}),
        (LEVELS.keys(), {"testbed", "tests", "benchmarks"}),
    ],
)
def test_a_layer_leaves_alone_what_is_not_its_job(packages, banned):
    for module in within(*packages):
        assert not banned & {name.split(".")[0] for name in imports(module)}, module


def test_each_class_says_what_it_is_for():
    assert [
        f"{name}.{node.name}" for name, node in nodes(TREES, ast.ClassDef) if not ast.get_docstring(node)
    ] == []


# Rule 1: a part is handed what it uses.


def test_nothing_below_the_run_imports_it_or_the_host():
    def users(owner):
        return [module for module in TREES if f"gossipfl.node.{owner}" in imports(module)]

    assert (users("run"), users("host")) == (
        ["gossipfl.api.session", "gossipfl.node.host"],
        ["gossipfl.api.session"],
    )


def test_no_part_of_the_node_writes_to_another_or_reads_its_private_state():
    found = []
    for name, node in nodes(within("node", "api", "learning", "sidecar.session"), ast.Attribute):
        own = isinstance(node.value, ast.Name) and node.value.id == "self"
        if not own and (isinstance(node.ctx, ast.Store) or re.match("_[a-z]", node.attr)):
            found.append(f"{name.split('.', 1)[1]}: {node.attr}")
    assert set(found) == {  # a module's own records, and a NumPy flag
        "node.members.contacts: found",
        "node.members.contacts: listed",
        "node.members.contacts: tried_at",
        "node.model.resume: writeable",
    }


def test_no_part_of_the_node_reaches_through_another():
    """`self._part.thing.more` is allowed only where `thing` is a record, a path, a channel or the log."""
    records = {
        "channel",
        "me",
        "status",
        "log",
        "rng",
        "phase",
        "provenance",
        "snapshot",
        "estimate",
        "path",
        "model",
    }
    found = set()
    for _, node in nodes(within("node", "api.session", "learning"), ast.Attribute):
        part = getattr(node.value, "value", None)
        if (
            isinstance(node.value, ast.Attribute)
            and getattr(getattr(part, "value", None), "id", "") == "self"
        ):
            found.add(node.value.attr)
    assert found <= records


# Rule 2: our row is built from its owners, never patched.


def test_only_the_host_and_its_run_make_our_row_and_only_the_fleet_keeps_it():
    inside = within("node", "api", "sidecar", "learning")
    assert [name for name, call in nodes(inside, ast.Call) if called(call) == "Member"] == [
        "gossipfl.node.host",
        "gossipfl.node.members.fleet",  # a blank one, until the first is built
    ]
    kept = nodes(TREES, ast.Attribute)
    assert {name for name, node in kept if node.attr == "me" and isinstance(node.ctx, ast.Store)} == {
        "gossipfl.node.members.fleet"
    }


# Rule 3: the phase changes only by `lifecycle.advance`.


def test_only_the_life_cycle_chooses_a_stage_and_only_its_driver_keeps_one():
    stores = [(name, node) for name, node in nodes(TREES, ast.Attribute) if isinstance(node.ctx, ast.Store)]
    assert [name for name, node in stores if node.attr == "phase"] == ["gossipfl.node.phase_driver"] * 2
    calls = nodes(within("node", "api", "sidecar", "protocol"), ast.Call)
    making = {name for name, call in calls if called(call) in ("Phase", "Transition")}
    assert making == {"gossipfl.protocol.lifecycle", "gossipfl.node.run"}  # the run makes the first
    setting = {
        name
        for name, call in calls
        if called(call) == "replace" and "state" in [k.arg for k in call.keywords]
    }
    assert setting == {"gossipfl.protocol.lifecycle", "gossipfl.protocol.finish", "gossipfl.node.run"}
