import dataclasses
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gossipfl.errors import UsageError
from gossipfl.net.transport import DEFAULT_PORT, Endpoint
from gossipfl.options import parsers
from gossipfl.options.definitions import NodeOptions, TaskOptions
from gossipfl.options.resolving import definitions, flag, fleet_key, resolve, variable
from gossipfl.store.keys import new_key

KEY, OTHER_KEY = new_key(), new_key()
KINDS = {name: kind for kind in (NodeOptions, TaskOptions) for name in definitions(kind)}

# For each option: a value as text, the same as a native value, what both mean, and another value.
SAMPLES = {
    **dict.fromkeys(("name", "node", "label", "model", "device", "shard", "split"), ("a", "a", "a", "b")),
    **dict.fromkeys(("project", "key_file", "crash_dumps", "data"), ("/a", "/a", Path("/a"), "/b")),
    "dashboard_token_file": ("/a", "/a", Path("/a"), "/b"),
    "dashboard_host": ("a", "a", "a", "b"),
    "dashboard_port": ("3", 3, 3, 5),
    "on_version": ("a b", "a b", "a b", "c"),
    "min_interval": ("2.5", 2.5, 2.5, 7),
    "max_drop": ("0.5", 0.5, 0.5, 0.1),
    "keep_versions": ("3", 3, 3, 5),
    "max_temperature": ("2.5", 2.5, 2.5, 7),
    **dict.fromkeys(
        ("dashboard", "crash_weights", "watch", "tensorboard", "no_augment", "personalise"),
        ("yes", True, True, False),
    ),
    **dict.fromkeys(("port", "wait_for", "batch", "imgsz", "seed", "snapshots", "window"), ("3", 3, 3, 5)),
    **dict.fromkeys(("timeout", "finish_timeout", "epochs", "lr"), ("2.5", 2.5, 2.5, 7)),
    **dict.fromkeys(("no_mdns", "stay", "fresh", "local_batch_norm", "robust"), ("yes", True, True, False)),
    **{name: ("a, b", ["a", "b"], ("a", "b"), "c") for name in ("interface", "ignore", "classes", "private")},
    "key": (KEY.text, KEY.text, KEY.text, OTHER_KEY.text),
    "peer": ("a,b:9", ["a", "b:9"], (Endpoint("a", DEFAULT_PORT), Endpoint("b", 9)), "c"),
    "yolo": ("a=1, b=[2, 3]", ["a=1", "b=[2, 3]"], ("a=1", "b=[2, 3]"), "c=4"),
    "snapshots_on": ("Disk", "disk", "disk", "gpu"),
    "task": ("Regress", "regress", "regress", "anomaly"),
    "bits": ("8", 8, 8, 16),
    "max_bandwidth": ("8", 8, 1e6, 16),
    "log_level": ("DEBUG", "debug", "debug", "error"),
    "log_format": ("json", "json", "json", "text"),
}


@pytest.fixture(autouse=True)
def no_variables(private_environment, monkeypatch):
    monkeypatch.delenv("GOSSIPFL_INTERFACE")  # nothing here opens a socket


def config(text, path="fleet.toml"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())
    return {"config": path}


def refusal(given, kind=NodeOptions, **options):
    with pytest.raises(UsageError) as caught:
        resolve(kind, given, **options)
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.mark.parametrize("name", KINDS)
def test_flags_and_keywords_win_then_variables_then_the_file(name, monkeypatch):
    text, native, meaning, other = SAMPLES[name]

    def value(given, **options):
        return getattr(resolve(KINDS[name], given, **options), name)

    assert value({name: None}) == getattr(KINDS[name](), name) != meaning
    for spelling in (name, flag(name)[2:]):
        assert value(config(f"{spelling} = {json.dumps(native)}")) == meaning
    file = config(f"{name} = {json.dumps(other)}")
    assert value(file) != meaning
    monkeypatch.setenv(variable(name), text)
    assert value(file) == meaning
    monkeypatch.setenv(variable(name), str(other))
    assert value({**file, name: native}) == value({**file, name: text}, flags=True) == meaning


def test_a_zero_overrides_and_an_empty_variable_does_not(monkeypatch):
    monkeypatch.setenv("GOSSIPFL_PORT", "9")
    monkeypatch.setenv("GOSSIPFL_NAME", "")
    options = resolve(NodeOptions, {"port": 0, **config('name = "a"')})
    assert (options.port, options.name) == (0, "a")


def test_the_port_that_kubernetes_injects_is_not_ours(monkeypatch):
    monkeypatch.setenv("GOSSIPFL_PORT", "tcp://192.0.2.1:7470")
    assert resolve(NodeOptions, {}).port is None
    assert resolve(NodeOptions, config("port = 9")).port == 9


def test_variables_from_a_windows_env_file_lose_their_line_ends(monkeypatch):
    config("bits = 8")
    for name, value in {"name": "lab ", "project": "state", "node": "", "config": "fleet.toml"}.items():
        monkeypatch.setenv(variable(name), f"{value}\r")
    assert resolve(NodeOptions, {}) == NodeOptions(name="lab", project=Path("state"), bits=8)


def test_key_and_key_file_are_one_setting(monkeypatch):
    def key(given):
        return fleet_key(resolve(NodeOptions, given), make=False)[0]

    Path("other").write_text(OTHER_KEY.text)
    monkeypatch.setenv("GOSSIPFL_KEY", KEY.text)
    assert key(config('key_file = "other"')) == KEY
    assert key({"key_file": "other"}) == OTHER_KEY
    monkeypatch.delenv("GOSSIPFL_KEY")
    monkeypatch.setenv("GOSSIPFL_KEY_FILE", "other")
    assert key(config(f'key = "{KEY.text}"')) == OTHER_KEY
    assert key({"key": KEY.text}) == KEY


def test_a_key_is_made_only_when_asked_for():
    with pytest.raises(UsageError, match="no fleet key here"):
        fleet_key(NodeOptions(), make=False)
    key, made = fleet_key(NodeOptions(), make=True)
    assert made and fleet_key(NodeOptions(), make=False) == (key, False)


def test_the_key_shows_in_no_error_and_no_repr():
    assert KEY.text[5:-1] not in repr(resolve(NodeOptions, {"key": KEY.text}))
    assert KEY.text[5:-1] not in refusal({"key": KEY.text[:-1]})
    for text in (f'key = "{KEY.text[:-1]}"', f"key = {KEY.text}", f'key = ["{KEY.text}"]', KEY.text):
        assert KEY.text[5:-1] not in refusal(config(text))


def test_an_error_names_the_spelling_that_was_used(monkeypatch):
    need = "must be one of 4, 8, 16, 32, not"
    assert refusal({"bits": 5}) == f"bits {need} 5."
    assert refusal({"bits": "5"}, flags=True) == f"--bits {need} '5'."
    assert refusal(config("bits = 5")) == f"bits in fleet.toml {need} 5."
    monkeypatch.setenv("GOSSIPFL_BITS", "5")
    assert refusal({}) == f"GOSSIPFL_BITS {need} '5'."


BAD = {
    "name": ["", "..", "a/b", "a\nb", "é" * 32, True],
    "node": ["a\x1b", "n" * 129],
    "project": ["", "a\0", 1.5],
    "port": [-1, 65536, 1.5, "http", True, "nan", 10**400],
    "timeout": [0, "inf", "20s"],
    "stay": ["maybe", 2],
    "max_bandwidth": [0, "fast", "1kbit", "1.2.3"],
    "peer": ["a:0", "a:65536", "http://a", "a b", "::1", ("orin", 7470), "7470", "192.0.2", "192.0.2.256"],
    "config": [True, 1.5],
}


@pytest.mark.parametrize(
    ("name", "value"), [(n, v) for n in BAD for v in BAD[n]], ids=lambda v: ascii(v)[:20]
)
def test_a_bad_value_gets_one_line(name, value):
    assert refusal({name: value}).startswith(f"{name} must be ")


@given(st.text() | st.integers() | st.floats() | st.booleans() | st.lists(st.text() | st.integers()))
def test_no_value_raises_anything_but_a_usage_error(value):
    for name, kind in KINDS.items():
        try:
            assert dataclasses.is_dataclass(resolve(kind, {name: value}))
        except UsageError as error:
            assert len(str(error).splitlines()) == 1


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("20", 2.5e6),
        ("20 Mbit/s", 2.5e6),
        ("20Mbps", 2.5e6),
        ("500kbit", 62_500),
        ("2MB/s", 2e6),
        ("1G", 1.25e8),
    ],
)
def test_rates_tell_bits_from_bytes(text, rate):
    assert parsers.bandwidth(text) == rate


TOML = '# the fleet\nname = "büro"\nWait-For = 3\npeer = ["a"]\nepochs = 2\n'
SAVED = {
    "crlf": TOML.replace("\n", "\r\n").encode(),
    "cr": TOML.replace("\n", "\r").encode(),
    "bom": TOML.encode("utf-8-sig"),
    "powershell": TOML.replace("\n", "\r\n").encode("utf-16"),
    "code page": TOML.encode("cp1252"),
    "decomposed": TOML.replace("ü", "u\u0308").encode(),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=list(SAVED))
def test_the_file_is_read_as_people_save_it(data):
    expected = NodeOptions(name="büro", wait_for=3, peer=(Endpoint("a", DEFAULT_PORT),))
    assert resolve(NodeOptions, config(data)) == expected
    assert resolve(TaskOptions, config(data)) == TaskOptions(epochs=2)


def test_paths_in_the_file_are_relative_to_it_and_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config('project = "state"\nkey_file = "~/key"', "etc/fleet.toml")
    monkeypatch.setenv("GOSSIPFL_CONFIG", "~/etc/fleet.toml")
    options = resolve(NodeOptions, {})
    assert (options.project, options.key_file) == (tmp_path / "etc/state", tmp_path / "key")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("waitfor = 2", 'unknown key "waitfor". Did you mean "wait_for"?'),
        ('"a\\nb" = 2', 'unknown key "a\\nb"'),
        ("bits = 4\nname: lab", "line 2"),
        ("wait_for = 2\nwait-for = 3", "sets wait_for twice"),
        ("#" * 2**21, "over 1 MiB"),
        ("peer = " + "[" * 17 + "]" * 17, "must be"),
        ("node = " + "[" * 100_000, "not valid TOML"),
        ("port = 0x" + "f" * 100_000, ""),
        ('node = "a"'.encode("utf-16")[:-1], "cut short"),
        ('peer = "' + "a," * 10_001 + '"', "at most 10,000 items"),
        ('project = "~\\u0000"', "must be a path"),
        ("bits =\u00a04", "no-break space"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_file_is_named_with_the_reason(text, message):
    said = refusal(config(text))
    assert "fleet.toml" in said and message in said


def test_a_missing_file_is_an_error():
    assert "absent.toml: No such file" in refusal({"config": "absent.toml"})


def test_a_number_in_quotes_is_a_number_in_a_table_too():
    found = resolve(TaskOptions, config('[yolo]\nmosaic = "0.5"\noptimizer = "SGD"\namp = false\nfreeze = 2'))
    assert found.yolo == ("mosaic=0.5", "optimizer='SGD'", "amp=False", "freeze=2")
