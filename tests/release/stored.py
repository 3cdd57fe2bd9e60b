"""Checks of the stored runs of `gossipfl run`, for tables, images and detection alike."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from tests.release.helpers import (
    RELEASE,
    TASKS,
    command,
    newest_checkpoint,
    read_json,
    recorded,
    restore,
    resumed_work,
    sha256,
    warnings_in,
)


@dataclass(frozen=True)
class Checkpoint:
    """Read without gossipfl, whose reader is under test."""

    weights: dict
    optimizer: dict  # by the parameter's number and torch's name, such as "0.exp_avg"

    samples: "int | None"  # in one pass over the data, if the release wrote it

    @classmethod
    def newest(cls, state):
        path = newest_checkpoint(state)
        with safe_open(path, "numpy") as file:
            record = json.loads(file.metadata()["gossipfl_checkpoint"])
        tensors, optimizer = load_file(path), {}
        for number, entries in json.loads(record["optimizer"])[0]["state"]["dict"]:
            for name, value in entries["dict"]:
                is_tensor = isinstance(value, dict)
                optimizer[f"{number}.{name}"] = (
                    tensors[f"optimizer/{value['tensor']}"] if is_tensor else value
                )
        weights = {name[len("model/") :]: each for name, each in tensors.items() if name.startswith("model/")}
        parcel = record["parcel"]
        return cls(
            weights, optimizer, sum(parcel["ledger"]["data"].values()) if record["format"] == 1 else None
        )


def assert_same(found, expected, rtol=0):
    assert expected and found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=rtol, err_msg=name)


def check_finished_run_is_left_as_it_is(name):
    state, task = restore(f"{name}-finished"), TASKS[name]
    result, identity = read_json(state / "result.json"), read_json(state / "folder.json")
    done = command(*task.run(task.epochs))
    assert warnings_in(done.err) == ["already finished"]
    assert sha256(state / "model.safetensors") == result["model_sha256"]
    assert {**result, "version": 1}.items() <= read_json(state / "result.json").items()
    assert [sha256(path) for path in state.glob("versions/000001-*.safetensors")] == [result["model_sha256"]]
    assert identity.items() <= read_json(state / "folder.json").items()
    assert not (state / "previous").exists()


def check_finished_run_is_rebuilt_from_its_checkpoint(name):
    """It scores as it did, too, which shows that the same samples are held out and prepared alike."""
    state, task = restore(f"{name}-finished"), TASKS[name]
    result = read_json(state / "result.json")
    for file in ("model.safetensors", "result.json"):
        (state / file).unlink()
    command(*task.run(task.epochs))
    again = read_json(state / "result.json")
    assert sha256(state / "model.safetensors") == again["model_sha256"] == result["model_sha256"]
    for key in ("samples_trained", "fleet_samples_trained", "classes", "final"):
        assert again[key] == result[key], key
    scores = {score: again["metrics"][score] for score in result["metrics"]}
    assert scores == pytest.approx(result["metrics"], abs=1e-3)


def check_predictions(name, *flags):
    restore(f"{name}-finished")
    expected = recorded(f"{name}-finished")["predictions"]
    found = json.loads(command("predict", *TASKS[name].inputs, "--json", "--device", "cpu", *flags).out)[
        "predictions"
    ]
    assert len(found) == len(expected) > 0
    for row, then in zip(found, expected):
        assert (row["source"], row["label"]) == (then["source"], then["label"])
        assert row["confidence"] == pytest.approx(then["confidence"], abs=1e-4)
        assert row.get("box") == pytest.approx(then.get("box"), abs=1)


def check_stopped_run_is_loaded_whole(name, rtol=0):
    """One epoch is long spent, so the node takes no step, and saves what it has loaded."""
    state, stored = restore(f"{name}-stopped"), Checkpoint.newest(RELEASE / "state" / f"{name}-stopped")
    last = newest_checkpoint(state)
    done = command(*TASKS[name].run(1))
    assert warnings_in(done.err) == []
    assert_same(load_file(state / "model.safetensors"), stored.weights, rtol)
    assert newest_checkpoint(state) > last
    assert_same(Checkpoint.newest(state).optimizer, stored.optimizer)
    result = read_json(state / "result.json")
    assert result["samples_trained"] == result["fleet_samples_trained"] == recorded(f"{name}-stopped")["work"]


def check_stopped_run_trains_only_what_is_left(name):
    state, then, task = restore(f"{name}-stopped"), recorded(f"{name}-stopped"), TASKS[name]
    stored, rows = Checkpoint.newest(state), (state / "metrics.csv").read_text()
    epochs = then["work"] // then["samples"] + 3
    done = command(*task.run(epochs))
    assert resumed_work(done.err) == [then["work"]]
    assert warnings_in(done.err) == []
    result = read_json(state / "result.json")
    # Had the data got another id, it would count twice, and double the budget.
    assert 0 <= result["fleet_samples_trained"] - epochs * then["samples"] < task.batch
    assert result["final"] and result["samples_trained"] == result["fleet_samples_trained"]
    final = load_file(state / "model.safetensors")
    assert any(not np.array_equal(final[tensor], values) for tensor, values in stored.weights.items())
    appended = (state / "metrics.csv").read_text()
    # New metrics add columns after the old ones.
    old, new = rows.splitlines(), appended.splitlines()
    assert len(new) > len(old) and all(f"{now},".startswith(f"{then},") for then, now in zip(old, new))
