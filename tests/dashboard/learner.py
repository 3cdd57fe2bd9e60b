"""A node with no torch that reports a loss and an accuracy: a logistic regression, until `stop` or EPOCHS."""

import os
import time
from pathlib import Path

import numpy as np

from gossipfl.adapters.factory import adapt
from gossipfl.api.session import Session
from gossipfl.node.model.enrolment import Enrolment
from gossipfl.observe.logs import make_log
from gossipfl.options.definitions import NodeOptions
from gossipfl.options.resolving import resolve


def main(options):
    truth, rng = np.random.default_rng(0).normal(size=300), np.random.default_rng()
    weights = np.zeros(300, np.float32)
    with Session(options, make_log(options.log_level, options.log_format)) as session:
        epochs = float(os.environ.get("EPOCHS", 100))
        session.enrol(Enrolment(adapt({"w": weights}, None), samples=10_000, epochs=epochs))
        reported = 0.0
        while not (Path("stop").exists() or session.done):
            x = rng.normal(size=(64, 300))
            y, p = x @ truth > 0, 1 / (1 + np.exp(-x @ weights))
            weights -= 0.1 * (p - y) @ x / len(x)
            session.step(len(x))
            if time.monotonic() - reported > 0.5:
                reported = time.monotonic()
                loss = -np.log(np.where(y, p, 1 - p)).mean()
                session.record({"loss": loss, "accuracy": ((p > 0.5) == y).mean()})
            time.sleep(0.05)
        session.finish()


if __name__ == "__main__":
    main(resolve(NodeOptions, {}))
