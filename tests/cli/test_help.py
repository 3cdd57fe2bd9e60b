"""Each command explains itself, and the shell can complete it."""

import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.shell_completion import ShellComplete

from gossipfl.cli.commands import cli
from gossipfl.cli.flags import resolve
from gossipfl.options.definitions import NodeOptions, TaskOptions
from gossipfl.options.resolving import definitions, flag
from tests.cli.inline import command, refused
from tests.test_manual import PAGES


def walk(node, path=()):
    yield path, node
    for name, child in getattr(node, "commands", {}).items():
        yield from walk(child, (*path, name))


COMMANDS = {" ".join(("gossipfl", *path)): node for path, node in walk(cli)}


def parse(line):
    """Does all that a command does with its line, short of running."""
    _, *words = shlex.split(re.split(r" (?:>|>>|\|) ", line)[0], comments=True)
    node = cli
    while words and words[0] in getattr(node, "commands", {}):
        node = node.commands[words.pop(0)]
    assert not isinstance(node, click.Group), f"{line} names no command"
    if "--help" not in words:
        parsed = node.make_context(node.name, words).params
        for kind in (NodeOptions, TaskOptions):
            resolve(kind, {**parsed, "config": None})


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_an_example_and_every_example_parses(name):
    done = command(*name.split()[1:], "--help")
    examples = re.findall(r"^ +(gossipfl .*)$", done.out, re.MULTILINE)
    assert done.code == 0 and any(line.startswith(name) for line in examples)
    for line in examples:
        parse(line)
    assert all(option.help for option in COMMANDS[name].params if isinstance(option, click.Option))


def test_the_manual_names_every_command_and_option():
    manual = (Path(__file__).parents[2] / "docs/options.md").read_text("utf-8")
    flags = [flag(name) for name in (*definitions(NodeOptions), *definitions(TaskOptions)) if name != "key"]
    assert [name for name in (*COMMANDS, *flags) if not re.search(rf"{name}(?![\w-])", manual)] == []


@pytest.mark.parametrize("line", ["gossipfl stats", "gossipfl ping --al", "gossipfl run --bits 3"])
def test_a_wrong_example_would_be_caught(line):
    with pytest.raises((AssertionError, click.UsageError, ValueError)):
        parse(line)


def test_the_commands_in_the_manual_parse():
    blocks = [
        block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.S)
    ]
    lines = re.findall(r"(?:^|bin/|-m |-- )(gossipfl .*?)(?: &)?$", "".join(blocks), re.MULTILINE)
    assert lines
    for line in lines:
        parse(line)


def test_the_list_of_commands_cuts_no_summary_short():
    assert "..." not in command("--help").out.partition("Commands:")[2]


def test_version():
    assert command("--version").out == f"gossipfl, version {importlib.metadata.version('gossipfl')}\n"


def test_cache_alone_shows_its_help():
    assert "gossipfl cache clear" in command("cache").out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ping a --all", "not both"),
        ("ping --wait 0", "--wait must be above 0"),
        ("status --wait nan", "--wait must be above 0"),
        ("status --wait soon", "--wait"),
        ("status --watch", "no fleet key"),
        ("pull", "no fleet key"),
        ("pull a --output b", "not both"),
        ("verify", "A"),
        ("predict x.png", "no finished run in runs/default"),
        ("export --name ppe", "no finished run in runs/ppe"),
        ("completion csh", "bash"),
        ("cache clear --name ..", "--name must be"),
    ],
)
def test_bad_usage_gets_one_line(line, cause):
    assert cause in refused(*line.split())


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ca", ["cache"]),
        ("cache ", ["clear"]),
        ("status --wat", ["--watch"]),
        ("run --bits ", ["4", "8", "16", "32"]),
        ("run --split d", ["dirichlet:"]),
        ("run --data ", ["<file>"]),
        ("run --project ", ["<dir>"]),
        ("run ", ["<file>"]),
        ("verify a ", ["<file>"]),
        ("export --precision i", ["int8"]),
        ("status --name ", []),
        ("ping --wait 0 --al", ["--all"]),
    ],
)
def test_tab_offers(line, offered):
    *words, typed = line.split(" ")
    items = ShellComplete(cli, {}, "gossipfl", "").get_completions(words, typed)
    assert [item.value if item.type == "plain" else f"<{item.type}>" for item in items] == offered


def test_bash_completes_with_the_printed_script(tmp_path):
    program = tmp_path / "gossipfl"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m gossipfl "$@"\n')
    program.chmod(0o755)
    press_tab = 'COMP_WORDS=(gossipfl p); COMP_CWORD=1; _gossipfl_completion gossipfl; echo "${COMPREPLY[*]}"'
    done = subprocess.run(
        ["bash", "-c", f"{command('completion', 'bash').out}\n{press_tab}"],
        env={**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.stderr) == ("pause ping predict pull\n", "")
