import contextlib
import http.client
import json
import zlib
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from gossipfl.errors import GossipError
from gossipfl.net.loop_thread import LoopThread
from gossipfl.observe.dashboard.rows import Source
from gossipfl.observe.dashboard.server import Dashboard, DashboardConfig
from gossipfl.observe.logs import make_log
from gossipfl.observe.observed_node import ObservedNode
from gossipfl.protocol.activity import Activity
from gossipfl.protocol.records import Member, State
from testbed.processes import wait_until


def get(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(url).port, timeout=60)
    try:
        connection.request(method, path, headers={name.replace("_", "-"): v for name, v in headers.items()})
        answer = connection.getresponse()
        return SimpleNamespace(status=answer.status, body=answer.read(), headers=answer.headers)
    finally:
        connection.close()


def samples(text):
    """Each figure of a Prometheus page, by its name and the values of its labels other than `fleet`."""
    return {
        (
            sample.name,
            *(value for name, value in sorted(sample.labels.items()) if name != "fleet"),
        ): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
    }


def row(name, state="training", silent=0.0, loss=None, **fields):
    """A healthy node's row, but for `fields`. Its id follows from its name."""
    usual = {
        "id": id_of(name),
        "addresses": (f"10.0.0.{zlib.crc32(name.encode()) % 250}",),
        "port": 7470,
        "state": State("training" if state == "dead" else state),
        "layout": "aa",
        "samples": 1000,
        "epochs": 10,
        "metrics": {} if loss is None else {"loss": loss},
        "activity": Activity(seconds=100),
    }
    return ObservedNode(Member(node=name, **{**usual, **fields}), state, silent)


def id_of(name):
    return f"{zlib.crc32(name.encode()):08x}"


class Rows(Source):
    """A source whose rows a test sets."""

    def __init__(self, *rows, own_id="", model=b"weights"):
        self.own_id, self.present, self.data = own_id, list(rows), model

    def rows(self):
        return self.present

    def not_ready_reason(self):
        return "" if self.present else "no node answers"

    def problems(self):
        return []

    async def model(self):
        if self.data is None:
            raise GossipError("No live node has a model yet.")
        return self.data


@contextlib.contextmanager
def serving(source, host="127.0.0.1", port=0, token_file=None):
    faults = []
    dashboard = Dashboard(
        DashboardConfig("ppe", host, port, token_file, Path("state")), source, faults.append
    )

    async def look():
        while True:
            await dashboard.refresh()

    with contextlib.closing(LoopThread(make_log("error", "text"))) as thread:
        thread.start(dashboard.start()).result()
        looking = thread.start(look())
        try:
            yield dashboard
        finally:
            thread.start(dashboard.close()).result()
        assert not faults and not looking.done()


def overview(url, condition, **headers):
    """The first that meets the condition."""
    latest = {}

    def met():
        latest.update(json.loads(get(url, "/api/fleet", **headers).body))
        return condition(latest)

    wait_until(met, lambda: f"the dashboard, which has {latest}", 60)
    return latest
