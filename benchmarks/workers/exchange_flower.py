"""Averages through Flower's `start_server`, which is several times faster than its SuperLink.

The server shares the first client's host, so only one client's weights cross the link. A round is
upload, FedAvg, download: `fit` hands in the weights and `evaluate` receives their mean.
"""

from __future__ import annotations

import multiprocessing
import socket
import threading
import time
from typing import Any

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from benchmarks.workers.channel import Channel
from benchmarks.workers.rounds import RoundsJob, Weights, make_weights, serve_rounds

PORT = 8080
MAX_ROUNDS = 10_000
SERVER_DEADLINE_SECONDS = 120


class OneDownloadFedAvg(FedAvg):
    """Clients have the mean from `evaluate`, so it is not sent again with `fit`."""

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        return super().configure_fit(server_round, ndarrays_to_parameters([]), client_manager)


class Client(NumPyClient):
    def __init__(self, weights: Weights) -> None:
        self._tensors = list(weights.values())
        self._wanted = threading.Semaphore(0)
        self._averaged = threading.Semaphore(0)

    def average(self) -> None:
        self._wanted.release()
        self._averaged.acquire()

    def fit(self, parameters: list[np.ndarray], config: Any) -> tuple[list[np.ndarray], int, dict]:
        self._wanted.acquire()
        return self._tensors, 1, {}

    def evaluate(self, parameters: list[np.ndarray], config: Any) -> tuple[float, int, dict]:
        for tensor, mean in zip(self._tensors, parameters):
            tensor[:] = mean
        self._averaged.release()
        return 0.0, 1, {}


def serve(address: str, clients: int) -> None:
    strategy = OneDownloadFedAvg(
        min_fit_clients=clients,
        min_evaluate_clients=clients,
        min_available_clients=clients,
        initial_parameters=ndarrays_to_parameters([]),
    )
    start_server(server_address=f"{address}:{PORT}", config=ServerConfig(MAX_ROUNDS), strategy=strategy)


def wait_for_server(address: str) -> None:
    """Flower's client gives up if its first attempt is refused."""
    deadline = time.monotonic() + SERVER_DEADLINE_SECONDS
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((address, PORT)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(f"Flower's server did not start on {address}")


def main() -> None:
    channel = Channel()
    weights = make_weights(RoundsJob(**channel.job))
    channel.pause()
    server = channel.addresses[0]
    if channel.rank == 0:
        multiprocessing.get_context("spawn").Process(
            target=serve, args=(server, len(channel.addresses))
        ).start()
    wait_for_server(server)
    client = Client(weights)
    threading.Thread(target=serve_rounds, args=(channel, weights, client.average), daemon=True).start()
    start_client(server_address=f"{server}:{PORT}", client=client.to_client(), insecure=True)


if __name__ == "__main__":
    main()
