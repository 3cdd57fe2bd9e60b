"""Networks on which not every host can dial every other. Each shape gives the pairs of caller and callee."""

from __future__ import annotations

import itertools
from typing import FrozenSet, Sequence, Tuple

from testbed.namespaces import Host

Links = FrozenSet[Tuple[str, str]]


def line(hosts: Sequence[str]) -> Links:
    return _among(*zip(hosts, hosts[1:]))


def rooms(hosts: Sequence[str]) -> Links:
    """Two halves, and one link between them."""
    half = len(hosts) // 2
    return _among(hosts[:half], hosts[half:], hosts[half - 1 : half + 1])


def hub(hosts: Sequence[str]) -> Links:
    """Two sites behind NAT. All can dial the first host, which can dial none."""
    first, *others = hosts
    return _among(others[::2], others[1::2]) | {(host, first) for host in others}


SHAPES = {"line": line, "rooms": rooms, "hub": hub}


def lay_out(shape: str, hosts: Sequence[Host]) -> None:
    """Has each real host drop the calls that it may not get, and all packets of hosts with no link to it."""
    links = SHAPES[shape]([host.address for host in hosts])
    for host in hosts:
        barred = [
            other.address
            for other in hosts
            if other is not host and (other.address, host.address) not in links
        ]
        rules = "".join(
            f"ip saddr {each} {'tcp flags == syn' * ((host.address, each) in links)} drop; "
            for each in barred
        )
        table = f"table inet shape {{ chain arriving {{ type filter hook input priority 0; {rules}}}; }}"
        assert host.popen(["nft", table]).wait() == 0


def _among(*groups: Sequence[str]) -> Links:
    return frozenset(pair for group in groups for pair in itertools.permutations(group, 2))
