"""Data that would flatter a score, or be misread in silence."""

import numpy as np
import pytest

from gossipfl.data.detect import open_source
from gossipfl.data.reading import Reading
from gossipfl.data.recipe import Column, Recipe
from gossipfl.protocol.scores import Figures, baseline
from tests.tasks.helpers import noted, picture, read, refusal, write

RNG = np.random.default_rng(0)


def table(path, header, rows):
    return write(path, header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))


def test_a_final_full_stop_makes_no_new_class_and_a_class_with_no_training_row_is_named(tmp_path):
    table(tmp_path / "d/train.csv", "x,label", [(i, ("cold", "warm", "sit down")[i % 3]) for i in range(9)])
    table(tmp_path / "d/test.csv", "x,label", [(0.5, "cold."), (1.5, "Warm."), (2.5, "sit_down")])
    source, _ = read(tmp_path / "d")
    assert source.classes == ("cold", "sit down", "sit_down", "warm")
    assert noted(source, "full stop", '"cold." into "cold"')
    assert noted(source, "nearly alike", "sit_down") and noted(source, "no training sample", "sit_down")


@pytest.mark.parametrize(
    ("name", "cell", "words"),
    [
        ("time_ms", lambda i: 1000 + 19 * i + i % 3, "clocks or ids"),
        ("UDI", lambda i: i + 1, "clocks or ids"),
        ("when", lambda i: f"2024-03-{1 + i // 60:02} 10:{i % 60:02}:00", "dates or times"),
        ("day", lambda i: f"{1 + i % 28}.{1 + i // 28}.2024", "dates or times"),
        ("a", lambda i: f"{1 + i // 100:02}.01.24", "dates or times"),
        ("Datum", lambda i: f"{1 + i // 100}.1.24", "dates or times"),
        ("a", lambda i: 20240105 + i // 100, "dates or times"),
        ("a", lambda i: f"2024010510{i // 60:02}{i % 60:02}", "dates or times"),
        ("a", lambda i: f"20240105_10{i // 60:02}{i % 60:02}", "dates or times"),
        ("a", lambda i: f"2024-01-05 10:{i // 60:02}:{i % 60:02} CET", "dates or times"),
        ("ms", lambda i: 900_000 - 20 * i, "clocks or ids"),
        ("timestamp", lambda i: 1_700_000_000 - 60 * i, "clocks or ids"),
    ],
)
def test_clocks_ids_and_dates_are_left_out_with_a_line(tmp_path, name, cell, words):
    rows = [(cell(i), RNG.normal(), ("sit", "walk", "run")[i // 100]) for i in range(300)]
    source, data = read(table(tmp_path / "t.csv", f"{name},ax,activity", rows))
    assert data.train_x.shape[1] == 1 and noted(source, words, "--ignore", name)


def test_a_column_that_only_rises_within_each_label_is_kept_with_a_warning(tmp_path):
    rows = [(i % 100 * 0.7, RNG.normal(), i // 100) for i in range(300)]
    source, data = read(table(tmp_path / "t.csv", "a,b,label", rows))
    assert data.train_x.shape[1] == 2 and noted(source, "give the label away", "--ignore", '"a"')


@pytest.mark.parametrize(
    ("name", "cell", "warned"),
    [
        ("session_id", lambda i: i // 50, True),
        ("session_id", lambda i: f"S{i // 50:02}", True),
        ("filename", lambda i: f"rec{i // 50}.wav", True),
        ("T", lambda i: 90 - i / 10, True),
        ("lap_time", lambda i: 90 - i / 10, True),
        ("gear", lambda i: i // 10 % 5, False),
        ("colour", lambda i: f"shade {i // 50 % 3}{i % 2}", False),
        ("latency_ms", lambda i: i * 37 % 101, False),
        ("firmware", lambda i: f"1.2.1{i % 3}", False),
        ("hertz", lambda i: 20_240_105 + i * 37 % 101, False),
    ],
)
@pytest.mark.parametrize("task", ["classify", "regress"])
def test_what_may_be_a_feature_is_kept_and_named_if_it_gives_the_label_away(
    tmp_path, name, cell, warned, task
):
    path = table(
        tmp_path / "t.csv", f"{name},x,label", [(cell(i), RNG.normal(), i // 50 % 3) for i in range(600)]
    )
    source, data = read(path, reading=Reading(task=task))
    assert data.train_x.shape[1] >= 2 and noted(source, "give the label away", "--ignore", name) == warned


def test_an_older_model_still_gets_its_dates_as_numbers(tmp_path):
    path = table(tmp_path / "t.csv", "date,x,label", [(20240104 + i % 2 * 2, i, i % 2) for i in range(9)])
    source = open_source(path)
    data = source.load(Recipe("table", "linear", 0, 0, (Column("date"),)), source.classes)
    assert set(data.train_x[:, 0]) == {20240104, 20240106} and noted(source, "takes dates", "--fresh")


@pytest.mark.parametrize("recording", [True, False])
def test_only_a_recording_is_held_out_in_blocks(tmp_path, recording):
    values = RNG.normal(size=2000)
    values = values.cumsum() if recording else values + np.arange(2000) // 1000 * 9  # sorted by class
    source, data = read(table(tmp_path / "t.csv", "x,label", zip(values, np.arange(2000) // 1000)))
    held = np.isin(values.astype("f4"), data.val_x)
    assert ("in blocks" in source.description, np.count_nonzero(np.diff(held)) == 10) == (
        recording,
        recording,
    )


def test_a_lopsided_last_column_is_doubted_unless_it_was_named(tmp_path):
    rows = [(RNG.normal(), i % 3 == 0, int(i % 50 == 0)) for i in range(200)]
    path = table(tmp_path / "t.csv", "temp,failed,cause", rows)
    assert noted(open_source(path), "98%", "--label", '"failed"')
    assert not noted(open_source(path, label="cause"), "--label")


def test_row_names_with_no_heading_are_left_out_and_a_folder_gives_each_files_reason(tmp_path):
    rows = [(f'"{i + 1}"', 20.5 + i % 4, ("cold", "warm")[i % 2]) for i in range(12)]
    source, data = read(table(tmp_path / "room.txt", '"temp","state"', rows))
    assert data.train_x.shape[1] == 1 and noted(source, "index")
    write(tmp_path / "d/a.txt", "x,y\n" + "1.5,2,a\n" * 9)
    write(tmp_path / "d/b.txt", "")
    message = refusal(open_source, tmp_path / "d")
    assert "a.txt: it:1 names 2 columns" in message and "b.txt: it is empty" in message


@pytest.mark.parametrize(("own", "scored", "seen"), [(0, 2, True), (1, 2, False)])
def test_validation_images_that_are_trained_on_never_pass_for_held_out(tmp_path, own, scored, seen):
    for shade, name in enumerate("ab"):
        for path in (f"train/{name}/1.png", f"val/{name}/copy.png"):
            picture(tmp_path / path, shade)
        if own:
            picture(tmp_path / f"val/{name}/2.png", 100 + shade)
    source, data = read(tmp_path)
    assert (len(data.val_y), data.seen) == (scored, seen) and noted(source, "training", "too")


@pytest.mark.parametrize(
    ("values", "copied", "scored", "seen"),
    [(10**6, 180, 20, False), (10**6, 200, 200, True), (25, 0, 200, False)],
)
def test_validation_rows_are_copies_if_chance_does_not_explain_them(tmp_path, values, copied, scored, seen):
    rows = np.random.default_rng(0).integers(0, [values, values, 2], (1000, 3))
    table(tmp_path / "train.csv", "x,y,label", rows[:800])
    table(tmp_path / "test.csv", "x,y,label", rows[800 - copied :][:200])
    source, data = read(tmp_path)
    assert (len(data.val_y), data.seen) == (scored, seen) and f"{scored} held out" in source.description
    assert noted(source, "training", f"{copied} of 200") if copied else not source.notes


def test_the_baseline_is_that_of_always_naming_the_commonest_class():
    figures = Figures({"accuracy": 0.9}, 100, {"a": (80, 0, 0), "b": (20, 0, 0), "c": (0, 3, 0)})
    assert baseline(figures) == pytest.approx({"accuracy": 0.8, "macro_f1": (160 / 180 + 0) / 2})
