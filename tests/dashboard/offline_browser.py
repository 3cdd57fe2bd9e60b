"""The page in headless Chromium, which contacts its makers and so runs only where there is no route out."""

import hashlib
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from selenium import webdriver

from gossipfl.protocol.activity import Activity, Notice
from gossipfl.protocol.board import Board
from gossipfl.store.model_file import read_model
from testbed.processes import GOSSIPFL, wait_until
from tests.dashboard.helpers import Rows, get, id_of, row, samples, serving
from tests.device.boards import NANO, heat, plant
from tests.offline import outside

outside()
MARKUP = "<img src=x onerror=alert(1)>&amp;"


class Page:
    def __init__(self, downloads):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        for flag in ("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"):
            options.add_argument(flag)
        options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        self.downloads = downloads
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))

    def resize(self, width, height=900):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.getClientRects().length)"
        return self.driver.execute_script(f"{script}.map(e => e.textContent)", selector)

    def until(self, selector, condition):
        """`condition` is a function of the visible texts, or a part of one."""
        met = condition if callable(condition) else lambda texts: any(condition in text for text in texts)
        wait_until(lambda: met(self.texts(selector)), lambda: f"{selector} in {self.texts('body')}", 60)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def errors(self):
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["source"] != "network"]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    opened = Page(tmp_path_factory.mktemp("downloads"))
    yield opened
    opened.driver.quit()


@pytest.fixture
def page(browser):
    browser.resize(1280)
    yield browser
    browser.driver.get("about:blank")
    assert browser.errors() == []


def test_a_real_fleet_learns_loses_a_node_gains_one_overheats_and_finishes(page, start, tmp_path):
    def learner(name, **options):
        return start(name, sys.executable, Path(__file__).with_name("learner.py"), **options)

    laptop = start("laptop", *GOSSIPFL, "dashboard", dashboard_port=0)
    url = wait_until(lambda: laptop.output.strip(), lambda: laptop.log)
    page.driver.get(url)
    page.until("#title", "Looking for nodes")
    assert get(url, "/readyz").status == 503

    board = plant(tmp_path / "board", NANO)
    ash, birch = learner("ash", wait_for=2, sysroot=board), learner("birch", wait_for=2)
    page.until("#title", lambda titles: titles == ["Learning"])
    page.until("#graph .link", lambda links: len(links) == 1)
    page.until("#charts canvas", lambda charts: len(charts) == 4)
    page.until("#progress", "left")
    page.until("[data-node=ash] .board", "2.5\xa0W")
    assert get(url, "/readyz").status == 200
    assert samples(get(url, "/metrics").body)["gossipfl_fleet_nodes", "training"] == 2

    page.find("#download").click()
    saved = page.downloads / "model.safetensors"
    wait_until(lambda: saved.exists() and saved.stat().st_size, "the download")
    assert read_model(saved).tensors["w"].any()

    birch.kill()
    cedar = learner("cedar", node=MARKUP, dashboard=1, dashboard_port=0, stay=1)
    page.until("#nodes tbody th", lambda names: MARKUP in names)
    page.until("[data-node=birch] .state", "dead")
    page.until("#title", "but birch has stopped answering")
    page.until("#events li", "lostbirch")
    page.until("#events li", f"joined{MARKUP}")
    assert page.texts("main img") == []

    heat(board, 95)
    page.until("#troubles li", "ash is too hot. Its training is paused at 95 °C")
    page.driver.get(cedar.await_event("dashboard up")["url"])
    page.until("#fleet", f"as {MARKUP} sees it")
    page.until("#events li", "too hotash")
    heat(board, 50)
    page.until("#events li", "cooledash")

    page.driver.get(url)
    for name in ("ash", "cedar"):
        (tmp_path / name / "stop").touch()
    sha256 = ash.result()["model_sha256"]
    page.until("#detail", f"2 of 3 hold the final model, {sha256[:8]}")
    assert hashlib.sha256(get(url, "/model.safetensors").body).hexdigest() == sha256
    for each in (ash, cedar):
        wait_until((each.state / "curves.svg").exists, "the picture")

    laptop.process.terminate()
    assert laptop.exit_code() == 0 and "error" not in laptop.log
    page.until("#offline", "does not answer")


def open_dashboard(start, name, **options):
    laptop = start(name, *GOSSIPFL, "dashboard", dashboard_port=0, **options)
    return laptop, wait_until(lambda: laptop.output.strip(), lambda: laptop.log)


@pytest.mark.parametrize("number", range(int(os.environ.get("FINISHES", 2))))
def test_a_clean_finish_shows_no_dead_node_and_keeps_the_download(page, start, monkeypatch, number):
    monkeypatch.setenv("EPOCHS", "0.3")
    _, url = open_dashboard(start, "laptop")
    script = Path(__file__).with_name("learner.py")
    nodes = [
        start(name, sys.executable, script, wait_for=3, dashboard=name == "a", dashboard_port=0)
        for name in "abc"
    ]
    own_page = number % 2
    page.driver.get(nodes[0].await_event("dashboard up")["url"] if own_page else url)
    (sha256,) = {each.result()["model_sha256"] for each in nodes}
    if own_page:
        page.until("#offline", "a has exited")
        assert page.texts("#title") == ["Finished"] and page.texts("#progress") == ["100%"]
        assert "dead" not in page.texts("#nodes .state")
        page.driver.get(url)
    page.until("#nodes .state", lambda states: states == ["left"] * 3)
    assert (
        page.texts("#title") == ["Finished"]
        and f"3 of 3 hold the final model, {sha256[:8]}" in page.texts("#detail")[0]
    )
    assert "lost" not in page.texts("#events .badge") and page.texts("#download")
    assert hashlib.sha256(get(url, "/model.safetensors").body).hexdigest() == sha256


def test_a_page_opened_late_has_the_same_curves_and_the_versions(page, start, monkeypatch):
    monkeypatch.setenv("EPOCHS", "0.8")
    _, early = open_dashboard(start, "early")
    script = Path(__file__).with_name("learner.py")
    for node in [start(name, sys.executable, script, wait_for=2, stay=1) for name in "ab"]:
        node.await_event("staying")
    _, late = open_dashboard(start, "late")

    def curves(url):
        """Each node's values. Its place on the time axis is known to a second."""
        nodes = json.loads(get(url, "/api/curves").body)["nodes"]
        return {
            (name, chart): [each for each in values if each is not None]
            for name in nodes
            for chart, values in nodes[name].items()
        }

    wait_until(lambda: curves(early) == curves(late) != {}, lambda: f"{curves(early)} and {curves(late)}")
    assert len(set(curves(late)["a", "loss"])) >= 4
    page.driver.get(late)
    page.until("#charts canvas", lambda charts: len(charts) == 4)
    page.until("#events li", "finisheda, b")
    page.until("#version-list li", "Version 1current")
    page.find("[data-save]").click()
    saved = page.downloads / "version-1.safetensors"
    wait_until(lambda: saved.exists() and saved.stat().st_size, "the download")


def fifty():
    names = [f"orin-{number}" for number in range(48)] + ["__proto__", "W" * 128]
    board = Board("NVIDIA Jetson Orin Nano", "MAXN_SUPER", 61.5, 14.2, 0.93, 8e9, 2.1e9)
    rows = [
        row(
            name,
            loss=0.3 + index / 500,
            progress=0.4,
            board=replace(board, celsius=96, too_hot=True) if name == "orin-37" else board,
            activity=Activity(
                seconds=100,
                partners={id_of(names[index - step]): 20_000 for step in (1, 7)},
                notices=(Notice(99, MARKUP, MARKUP, "x" * 240),),
            ),
        )
        for index, name in enumerate(names)
    ]
    return Rows(*rows, model=None)


def test_fifty_nodes_fit_a_phone_behind_a_token_and_the_one_in_trouble_comes_first(page):
    with serving(fifty(), host="0.0.0.0") as dashboard:
        url = f"http://10.77.0.1:{dashboard.url.rpartition(':')[2]}"
        page.resize(360, 640)
        page.driver.get(url)
        page.until("#login", "needs its token")
        page.find("#token").send_keys("not the tøken\n")
        page.until("#wrong", "not the token")
        assert page.texts("main") == []
        page.find("#token").clear()
        page.find("#token").send_keys(f"{dashboard.token}\n")

        page.until("#title", "Training, but orin-37 is too hot")
        assert page.texts("#nodes tbody th")[0] == "orin-37" and len(page.texts("#nodes tbody tr")) == 12
        assert len(page.texts("#graph .node")) == 50 and len(page.texts("#graph .link")) == 100
        page.find("#more").click()
        page.find("tr[data-node=orin-5]").click()
        assert len(page.texts("#nodes tbody tr")) == 50 and len(page.texts("#graph .link.picked")) == 4
        assert page.driver.execute_script("return document.documentElement.scrollWidth") <= 360
        assert page.texts("main img") == [] and MARKUP in page.texts("#events .badge")
        page.find("#download").click()
        page.until("#refused", "No live node has a model yet.")

        page.driver.execute_script("sessionStorage.clear()")
        page.driver.get("about:blank")
        page.driver.get(f"{url}#token={dashboard.token}")
        page.until("#title", "orin-37")
        assert dashboard.token not in page.driver.current_url
