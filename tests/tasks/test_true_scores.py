"""Data that would flatter a score, or be misread in silence."""

import numpy as np
import pytest

from gossipfl.data.detect import open_source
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


def test_the_baseline_is_that_of_always_naming_the_commonest_class():
    figures = Figures({"accuracy": 0.9}, 100, {"a": (80, 0, 0), "b": (20, 0, 0), "c": (0, 3, 0)})
    assert baseline(figures) == pytest.approx({"accuracy": 0.8, "macro_f1": (160 / 180 + 0) / 2})
