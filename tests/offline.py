"""Runs a file of tests on a host with no route out, for libraries that might contact their makers.

Such a file is named `offline_*.py`, so that pytest does not find it by itself. It calls `outside`
before anything else, and its tests share one process, which saves importing those libraries again and again.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_offline(lan, file, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    # Less than the caller's own limit, so that a test which hangs is named, with its stack.
    pytest = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "--timeout", "150"]
    process = lan.add_host().popen(
        [*pytest, ROOT / "tests" / file],
        env={**environment, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    output, _ = process.communicate()
    assert process.returncode == 0, output


def outside():
    """A list that grows by each look-up of, or connection to, anything but loopback."""
    routes = Path("/proc/net/route").read_text().splitlines()
    assert all(line.split()[1] != "00000000" for line in routes), "only run_offline may start this file"
    attempts = []

    def note(event, arguments):
        if event in ("socket.getaddrinfo", "socket.gethostbyname", "urllib.Request"):
            host = arguments[0]
        elif event == "socket.connect" and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if host not in ("127.0.0.1", "localhost", "::1"):
            attempts.append(host)

    sys.addaudithook(note)
    return attempts


def command(capsys, *arguments):
    """Runs `gossipfl` in this process, and returns what it printed to standard output and error."""
    from gossipfl.cli.commands import cli

    capsys.readouterr()
    cli(args=list(map(str, arguments)), standalone_mode=False)
    return capsys.readouterr()
