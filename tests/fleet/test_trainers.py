"""The callbacks, with the real transformers, peft and Lightning."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.processes import wait_until


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["transformers", pytest.param("lightning", marks=pytest.mark.long)])
def test_a_trainer_killed_half_way_beside_a_slower_one_ends_on_the_fleets_model(start, lan, kind):
    script, hosts = Path(__file__).with_name("trainer_node.py"), [lan.add_host(), lan.add_host()]
    command = [sys.executable, script, kind]
    fast = start("fast", *command, 1, 0.1, host=hosts[0], wait_for=2)
    slow = start("slow", *command, 2, 0.7, host=hosts[1], wait_for=2)
    wait_until(
        lambda: any(row["progress"] > 0.4 for row in fast.rows()) and any(fast.state.glob("checkpoints/*s")),
        lambda: f"half of the budget:\n{fast.log}",
    )
    fast.kill()
    fast = start("fast", *command, 1, 0.1, host=hosts[0], wait_for=2)
    results = [node.result() for node in (fast, slow)]
    assert fast.events("resumed")
    assert results[0]["model_sha256"] == results[1]["model_sha256"]
    work = results[0]["work_by_node"]
    assert work["fast"] > 64 * 16 > work["slow"] > 64  # more and less than its own 16 epochs
    assert sum(work.values()) == pytest.approx(2 * 64 * 16, rel=0.1)
    for node in (fast, slow):
        rates = json.loads(node.output.splitlines()[-1])
        assert rates[-1] < 0.001 < rates[0]
        assert any({"loss", "grad_norm"} <= row.keys() for row in node.rows())


def test_neither_library_is_imported_until_its_callback_is_made():
    script = (
        "from gossipfl import *; import sys; print({'transformers', 'lightning', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
