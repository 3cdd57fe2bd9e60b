"""The program on a board that no one watches, with NVIDIA's torch."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.processes import GOSSIPFL

# torch asks its C++ half for this one function to learn whether it was built with torch.distributed.
WITHOUT_DISTRIBUTED = """
import sys

class Hook:
    def find_spec(self, name, *_):
        if name == "torch.distributed":
            for function in ("_c10d_init", "_rpc_init", "_dist_autograd_init"):
                vars(sys.modules["torch._C"]).pop(function, None)

sys.meta_path.insert(0, Hook())
from gossipfl.cli.entry import main
main()
assert not hasattr(sys.modules["torch"].distributed, "init_process_group")
"""

SIGNALS = """
import signal
from gossipfl.cli import entry

def run():
    signal.raise_signal(signal.SIGHUP)
    print("went on")

def run_and_save():
    try:
        run()
    except KeyboardInterrupt:
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)
        print("saved")

entry.run_command = run_and_save
entry.main()
"""


def redirected(redirections, *command):
    shell = ["sh", "-c", f'exec "$@" {redirections}', "sh", *map(str, command)]
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}
    return subprocess.run(shell, capture_output=True, text=True, timeout=120, env=environment)


@pytest.mark.slow
def test_a_run_needs_neither_torch_distributed_nor_anywhere_to_print(images):
    arguments = ["run", "--data", images("photos", "red", "green"), "--no-mdns", "--epochs", 60]
    done = redirected("<&- >/dev/full 2>&-", sys.executable, "-c", WITHOUT_DISTRIBUTED, *arguments)
    assert done.returncode == 0
    assert json.loads(Path("runs/default/result.json").read_text())["metrics"]["accuracy"] == 1


def test_no_module_names_torch_distributed():
    sources = list((Path(__file__).parents[2] / "gossipfl").rglob("*.py"))
    named = r"torch\.distributed|from torch import .*distributed"
    assert sources and [path for path in sources if re.search(named, path.read_text())] == []


def test_output_that_is_the_whole_point_is_an_error_on_a_full_disk_and_exit_codes_hold():
    done = redirected(">/dev/full", *GOSSIPFL, "key")
    assert (done.returncode, done.stderr) == (1, "gossipfl: [Errno 28] No space left on device\n")
    assert redirected("2>/dev/full", *GOSSIPFL, "fit").returncode == 2


@pytest.mark.parametrize(("hang_up", "printed"), [("SIG_DFL", "saved"), ("SIG_IGN", "went on")])
def test_a_hang_up_saves_undisturbed_by_further_signals_and_under_nohup_changes_nothing(hang_up, printed):
    script = f"import signal; signal.signal(signal.SIGHUP, signal.{hang_up}){SIGNALS}"
    assert redirected("", sys.executable, "-c", script).stdout == f"{printed}\n"
