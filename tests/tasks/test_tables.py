"""Tables across options, files and devices."""

import numpy as np
import pytest

from gossipfl.data.detect import open_source
from gossipfl.data.split import Shard, Share
from gossipfl.data.summary import agree
from tests.tasks.helpers import labelled_rows, noted, picture, read, recipe_of, refusal, write

TABLE = "id,kind,heart_rate,room\n7,a,60,hall\n9,b,80,ward\n"


@pytest.mark.parametrize(
    ("label", "ignore"), [("Kind", ["ID", "room"]), ("2", ["1", "4"]), ("kind", ["id,4"])]
)
def test_columns_are_named_or_numbered(tmp_path, label, ignore):
    found = read(write(tmp_path / "t.csv", TABLE), label=label, ignore=ignore)
    assert labelled_rows(*found) == [(60, "a"), (80, "b")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"label": "knid"}, '"kind"'),
        ({"label": "0"}, "from 1 to 4"),
        ({"ignore": ["9"]}, "--ignore"),
        ({"ignore": ["room"]}, "both ignored and the label"),
        ({"ignore": ["1", "2", "3"]}, "no column to learn from"),
    ],
)
def test_a_wrong_column_gets_its_cause(tmp_path, options, cause):
    assert cause in refusal(open_source, write(tmp_path / "t.csv", TABLE), **options)


def test_another_device_may_order_and_spell_its_columns_differently(tmp_path):
    ours, data = read(write(tmp_path / "a.csv", TABLE), label="kind")
    theirs = open_source(write(tmp_path / "b.csv", "Room;Heart Rate;ID;KIND\nHall;60;7;a\nWard;80;9;b\n"))
    same = theirs.load(recipe_of(ours), ours.classes)
    assert same.train_x.tolist() == data.train_x.tolist() == [[7, 60, 1, 0], [9, 80, 0, 1]]
    assert same.data_id == data.data_id
    assert recipe_of(ours, theirs) == recipe_of(theirs, ours)


def test_a_newcomer_is_told_how_its_columns_differ(tmp_path):
    recipe = recipe_of(open_source(write(tmp_path / "a.csv", TABLE), label="kind", ignore=["id"]))

    def newcomer(text):
        return open_source(write(tmp_path / "b.csv", text))

    assert '"heart_rate"' in refusal(newcomer("id,room,kind\n1,hall,a\n").load, recipe, ["a"])
    assert "holds numbers here" in refusal(newcomer("heart_rate,room,kind\n1,2,a\n").load, recipe, ["a"])
    source = newcomer("heart_rate,room,age,kind\n70,yard,3,a\n")
    assert source.load(recipe, ["a"]).train_x.tolist() == [[70, 0, 0]]
    assert noted(source, '"yard"')
    assert noted(source, '"age"')


def test_rows_are_held_out_by_class_and_scaling_sees_only_training_rows(tmp_path):
    path = write(
        tmp_path / "t.csv", "".join(f"{i * 37 % 101},{'a' if i < 80 else 'b'}\n" for i in range(100))
    )
    source, whole = read(path)
    assert "at random" in source.description and 0 < min(np.bincount(whole.val_y)) < len(whole.val_y) < 20
    shards = [read(path, share=Share(Shard(i, 2), seed=5)) for i in range(2)]
    assert all(np.array_equal(data.val_x, whole.val_x) for _, data in shards)
    assert len({whole.data_id, *(data.data_id for _, data in shards)}) == 3
    for sources in ([source], [source for source, _ in shards]):
        scaling = agree([source.summary() for source in sources], model=None, imgsz=None)[1]
        assert scaling.mean == pytest.approx(whole.train_x.mean(0))
        assert scaling.std == pytest.approx(whole.train_x.std(0))
    assert read(path, share=Share(Shard(199, 200)))[1].train_x.shape == (0, 1)


def test_whole_files_are_held_out_and_strays_are_reported(tmp_path):
    for i in range(20):
        write(tmp_path / f"d/room{i % 2}/trial{i}", f"{i},0.5,a\n{i},1.5,b\n" * 3)
    write(tmp_path / "d/README.txt", "About, these, data\n")
    write(tmp_path / "d/notes", "Recorded on Monday, by Kim\nand on Friday, by Lee\n")
    write(tmp_path / "d/empty.csv", "")
    picture(tmp_path / "d/plots/loss.png")
    source, data = read(tmp_path / "d")
    assert (len(data.train_y), len(data.val_y)) == (108, 12)
    assert not set(data.train_x[:, 0]) & set(data.val_x[:, 0])
    assert all(noted(source, name) for name in ("README.txt", "notes", "empty.csv", "loss.png"))


def test_rows_are_held_out_when_each_file_is_a_class(tmp_path):
    for i in range(8):
        write(tmp_path / f"d/{i}.csv", f"0.5,{i}\n" * 10)
    data = read(tmp_path / "d")[1]
    assert set(data.val_y) == set(data.train_y) == set(range(8)) and len(data.val_y) < 20


@pytest.mark.parametrize(
    "names", [("train.csv", "test.csv"), ("Train/a", "val/b"), ("x_train.csv", "x_valid.csv")]
)
def test_names_give_the_split(tmp_path, names):
    write(tmp_path / "d" / names[0], "x,z,y\n1,2,a\n")
    write(tmp_path / "d" / names[1], "z,x,y\n4,3,b\n")
    source, data = read(tmp_path / "d")
    assert (source.classes, data.train_x.tolist(), data.val_x.tolist()) == (("a", "b"), [[1, 2]], [[3, 4]])


def test_a_test_file_with_no_labels_is_left_out(tmp_path):
    write(tmp_path / "d/train.csv", "x,z,y\n1,2,a\n")
    write(tmp_path / "d/test.csv", "x,z\n3,4\n")
    source, data = read(tmp_path / "d")
    assert labelled_rows(source, data) == [(1, 2, "a")]
    assert noted(source, "test.csv")


def test_pieces_of_one_file_share_its_header(tmp_path):
    write(tmp_path / "d/xaa", "x,y,z\n1,a,2\n")
    write(tmp_path / "d/xab", "3,b,4\n5,b,6\n")
    assert labelled_rows(*read(tmp_path / "d", label="y")) == [(1, 2, "a"), (3, 4, "b"), (5, 6, "b")]


@pytest.mark.parametrize(("other", "cause"), [("x,y\n1,a\n", 'lacks "z"'), ("x,y,z\n1,a,2\n", "--label")])
def test_csv_files_that_disagree_are_refused(tmp_path, other, cause):
    write(tmp_path / "d/a.csv", "x,z,y\n1,2,a\n3,4,b\n")
    write(tmp_path / "d/b.csv", other)
    assert cause in refusal(open_source, tmp_path / "d")


def test_ids_get_a_warning(tmp_path):
    source = open_source(write(tmp_path / "t.csv", "n,who,y\n" + "".join(f"{i},u{i},a\n" for i in range(30))))
    assert noted(source, "--ignore", '"n"')
    assert noted(source, "--ignore", '"who"')


def test_a_column_named_like_a_label_is_pointed_out_unless_it_is_the_label(tmp_path):
    path = write(tmp_path / "t.csv", "Label,x,flag\na,1,0\nb,2,1\n")
    assert noted(open_source(path), '"flag"', "--label", '"Label"')
    assert not open_source(path, label="flag").notes


def test_the_limit_on_lines_is_for_all_files_together(tmp_path, monkeypatch):
    monkeypatch.setattr("gossipfl.data.tables.delimited.MAX_LINES", 5)
    for name in "ab":
        write(tmp_path / f"d/{name}.csv", "1,a\n" * 3)
    assert "limit of 5 lines" in refusal(open_source, tmp_path / "d")
