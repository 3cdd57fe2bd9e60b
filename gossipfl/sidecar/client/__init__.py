"""The gossipfl client: `join` and `step` for a trainer whose node is `gossipfl sidecar`.

    import gossipfl_client as gossipfl

    with gossipfl.join(model, optimizer, samples=len(train_set)) as node:
        for x, y in loader:
            ...
            optimizer.step()
            node.step(len(x))

`gossipfl sidecar --write-client .` joins gossipfl's own modules into one file, which stands alone and needs
only Python 3.6 and NumPy.

The sidecar decides everything, and sends commands. Two threads move the bytes, and `step()` carries out the
commands that have arrived, in order. So the model is touched only in the trainer's thread, and `step()` waits
neither for the network nor for the sidecar.
"""

from gossipfl.errors import GossipError, UsageError
from gossipfl.sidecar.client.node import Node, join

__all__ = ["GossipError", "Node", "UsageError", "join", "lightning_callback", "transformers_callback"]
