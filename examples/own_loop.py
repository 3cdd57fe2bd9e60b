"""An ordinary training loop, with the two statements that make it one node of a fleet. On each device:

    python examples/own_loop.py

Options come from the environment, such as GOSSIPFL_KEY and GOSSIPFL_WAIT_FOR. The data here is made up:
each device draws its own points, and the model learns which lie inside a circle.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gossipfl


def points(count):
    x = torch.randn(count, 2)
    return x, (x.norm(dim=1) < 1.2).long()


train_set = TensorDataset(*points(10_000))
loader = DataLoader(train_set, batch_size=64, shuffle=True)
model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

with gossipfl.join(model, optimizer, samples=len(train_set), epochs=10) as node:
    for x, y in node.batches(loader):  # until the fleet has made 10 passes, at a rate that falls to 0
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        node.record(loss=loss)  # optional: for `gossipfl status`, the dashboard and metrics.csv
    print(f"peers {node.peers}")

# The model now holds the fleet's final weights, the same on every device.
x, y = points(2_000)
print(f"accuracy {(model(x).argmax(dim=1) == y).float().mean():.3f}")
