"""A fleet of an x86-64 node and an emulated aarch64 one. `make test-arm` runs it; pytest does not find it."""

import hashlib
import os
import sys

# Each has two of the four classes. The fast one sleeps, or it would spend the budget alone.
TRAINER = """
import platform, sys, time, torch, gossipfl
from torch import nn

first = int(sys.argv[1])
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)

def batch(labels):
    return torch.randn(len(labels), 32) + 5 * torch.eye(32)[labels], labels

with gossipfl.join(model, optimizer, samples=4800, epochs=2, wait_for=2) as node:
    while not node.done:
        began = time.monotonic()
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - node.progress)
        x, y = batch(first + torch.arange(16) % 2)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        node.step(len(x))
        time.sleep(max(0, began + 0.1 - time.monotonic()))
x, y = batch(torch.arange(1000) % 4)
print(platform.machine(), torch.__version__, float((model(x).argmax(1) == y).float().mean()))
"""


def test_an_aarch64_node_and_an_x86_64_one_learn_each_others_classes_and_end_on_one_hash(start):
    options = {"log_level": "debug", "no_mdns": 1}  # qemu 7.2 lacks a socket option that mDNS needs
    native = start("x86_64", sys.executable, "-c", TRAINER, 0, **options)
    peer = f"127.0.0.1:{native.await_event('node up')['port']}"
    nodes = [native, start("aarch64", os.environ["PYTHON_ARM"], "-c", TRAINER, 2, peer=peer, **options)]
    results = [node.result(900) for node in nodes]
    for node, result in zip(nodes, results):
        machine, version, accuracy = node.output.split()
        digest = hashlib.sha256((node.state / "model.safetensors").read_bytes()).hexdigest()
        exchanges = [event for event in node.events("exchanged") if not event["dense"]]
        print(
            f"\n{machine}, torch {version}: {result['samples_trained']} samples, {len(exchanges)} "
            f"low-rank exchanges, "
            f"accuracy {float(accuracy):.3f}, model {digest[:16]}"
        )
        assert machine == node.name and result["samples_trained"] and len(exchanges) > 4
        assert digest == result["model_sha256"] == results[0]["model_sha256"]
        assert float(accuracy) > 0.9
