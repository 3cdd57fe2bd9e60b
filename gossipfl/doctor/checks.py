"""Runs all the checks, in the order in which a new user would fix what they find."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from gossipfl.device.cuda import device_name
from gossipfl.device.machine import Machine, this_machine
from gossipfl.doctor import host
from gossipfl.doctor.findings import Finding, Status, ok, problem
from gossipfl.doctor.network import SET_KEY, check_network
from gossipfl.doctor.probe_runner import ProbeResult, run_probe
from gossipfl.doctor.scan import NetworkScan, scan_network
from gossipfl.doctor.software import check_software
from gossipfl.errors import GossipError, UsageError
from gossipfl.net import interfaces
from gossipfl.net.loop_thread import run_in_thread
from gossipfl.options.definitions import NodeOptions
from gossipfl.options.resolving import fleet_key
from gossipfl.store import keys


@dataclass(frozen=True)
class CheckResults:
    """The findings, with the facts that they rest on."""

    machine: Machine
    probed: ProbeResult
    scan: NetworkScan
    findings: tuple[Finding, ...]

    def count(self, status: Status) -> int:
        return sum(finding.status is status for finding in self.findings)


def run_checks(options: NodeOptions, device: str | None, python: str | None) -> CheckResults:
    """Changes nothing: it makes no key and no folder."""
    interfaces.check_interfaces(options.interface)
    machine, wanted = this_machine(), device_name(device) if device else None
    board = list(host.check_board(machine, options.max_temperature))
    room = [*host.check_memory(machine), host.check_disk(options.project / options.name)]
    probed = run_probe(python or machine.python, wanted or "cuda")
    machine = replace(machine, python=python or machine.python, python_version=probed.python)
    key, about_key = _key(options)
    try:
        scan, about_tls = run_in_thread(scan_network(options, key)), []
    except GossipError as error:  # no room for the certificate's file
        scan, about_tls = NetworkScan(), [problem("disk", str(error), 'export TMPDIR="$HOME"')]
    addresses = interfaces.addresses(options.interface)
    on_one_machine = bool(options.interface) and addresses == (interfaces.LOOPBACK,)
    needs_lan = not (options.peer or scan.answered or on_one_machine)
    findings = (
        *board,
        *host.check_container(machine, gpu_works=bool(probed.gpu), needs_lan=needs_lan),
        *check_software(machine, probed, wanted),
        *room,
        *about_tls,
        host.check_clock(time.time(), scan.clock_offsets),
        about_key,
        *check_network(options, scan),
    )
    return CheckResults(machine, probed, scan, findings)


def _key(options: NodeOptions) -> tuple[keys.AnyKey, Finding]:
    """If there is no key, a throwaway one shows which nodes a first start here would fail to meet."""
    try:
        source = "GOSSIPFL_KEY or --config" if options.key else options.key_file or keys.default_key_file()
        return fleet_key(options, make=False)[0], ok("key", f"From {source}")
    except OSError as error:
        return keys.new_key(), problem("key", f"Cannot read {error.filename}: {error.strerror}", SET_KEY)
    except UsageError as error:
        if options.key_file or keys.default_key_file().exists():
            return keys.new_key(), problem("key", str(error), SET_KEY)
        return keys.new_key(), ok("key", "None yet. The first node makes one; the others need GOSSIPFL_KEY")
