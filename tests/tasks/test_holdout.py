"""A sample keeps its side while the data around it changes."""

import shutil

import numpy as np
import pytest

from gossipfl.data import holdout
from gossipfl.data.detect import open_source
from gossipfl.data.holdout import HELD, NEW, TRAINED, HoldOut
from gossipfl.data.images.idx import write_idx
from tests.tasks.helpers import noted, picture, recipe_of, refusal, write


class Device:
    """Reads its data as after a restart, and checks that no sample is ever seen on both sides."""

    def __init__(self, path, hold_out=HoldOut()):  # noqa: B008
        self.path, self.hold_out, self.trained, self.held = path, hold_out, set(), set()

    def read(self):
        source = open_source(self.path)
        recipe = recipe_of(source)
        self.hold_out = source.divide(self.hold_out, recipe)
        data = source.load(recipe, source.classes)
        self.trained |= {x.tobytes() for x in data.train_x}
        self.held |= {x.tobytes() for x in data.val_x}
        assert self.held and not self.trained & self.held
        assert len(set(data.sample_ids.tolist())) == len(data.train_y)
        return data


def rows(numbers, classes="abc"):
    return "x,z,y\n" + "".join(f"{i * i},{i % 7},{classes[i % len(classes)]}\n" for i in numbers)


@pytest.mark.parametrize("seed", range(4))
def test_rows_keep_their_side_through_weeks_of_changes(tmp_path, seed):
    rng, files, device = np.random.RandomState(seed), {}, Device(tmp_path / "d")
    for day in range(24):
        new, old = list(range(100 * day, 100 * day + 60)), rng.choice(list(files) or ["0"])
        change = rng.choice(["add", "add", "append", "copy", "remove", "relabel"]) if day > 2 else "add"
        if change == "remove" and len(files) > 2:
            del files[old]
            (tmp_path / f"d/{old}.csv").unlink()
        elif change == "append":
            files[old] = (new[:20] + files[old][0], files[old][1])
        elif change == "relabel":
            files[old] = (files[old][0], "bca")
        else:
            files[str(day)] = (files[old][0][::2] + new[:10] if change == "copy" else new, "abc")
        for name, content in files.items():
            write(tmp_path / f"d/{name}.csv", rows(*content))
        data = device.read()
        assert set(data.train_y) == {0, 1, 2}
    assert 0.04 < len(device.held) / len(device.held | device.trained) < 0.3


def test_images_keep_their_side_when_relabelled_renamed_and_copied(tmp_path):
    for i in range(80):
        picture(tmp_path / f"d/{'ab'[i % 2]}/{i}.png", i)
    device = Device(tmp_path / "d")
    first = device.read()
    for i in range(0, 40, 2):
        (tmp_path / f"d/a/{i}.png").rename(tmp_path / f"d/b/was-a-{i}.png")
    moved = device.read()
    assert moved.data_id != first.data_id and len(moved.val_y) == len(first.val_y)
    relabelled = np.count_nonzero((first.train_y == 0) & (first.train_x[:, 0, 0, 0] < 40))
    assert len(np.setdiff1d(moved.sample_ids, first.sample_ids)) == relabelled
    shutil.copytree(tmp_path / "d/b", tmp_path / "d/b/again")
    (tmp_path / "d/a").rename(tmp_path / "d/c")
    assert len(device.read().train_y) > len(moved.train_y)


def photo_sides(folder, hold_out):
    """The source, its sides, and the photos trained on and held out. A photo's number is its shade of red."""
    source = open_source(folder)
    hold_out = source.divide(hold_out, recipe_of(source))
    data = source.load(recipe_of(source), source.classes)
    return source, hold_out, set(data.train_x[:, 0, 0, 0]), set(data.val_x[:, 0, 0, 0])


def write_copies(folder, photos, copies, name="{}_jpg.rf.{}.png"):
    for i in range(photos):
        for copy in copies:
            picture(folder / "ab"[i % 2] / name.format(i, copy), (i, copy + 1, 0), mode="RGB")


@pytest.mark.parametrize("photos", [4, 40])
def test_roboflows_copies_of_a_photo_stay_together(tmp_path, photos):
    write_copies(tmp_path, photos, range(3))
    shutil.copy(tmp_path / "a/0_jpg.rf.1.png", tmp_path / "a/2_jpg.rf.9.png")
    source, _, trained, held = photo_sides(tmp_path, HoldOut())
    assert held and not trained & held and not source.notes


def test_a_new_copy_joins_its_photo_and_a_placed_one_keeps_its_side(tmp_path):
    write_copies(tmp_path, 40, [0], "{}-{}.png")
    _, stored, trained, held = photo_sides(tmp_path, HoldOut())
    for path in list(tmp_path.glob("*/*")):
        path.unlink()
    write_copies(tmp_path, 40, range(3))
    assert photo_sides(tmp_path, stored)[2:] == (trained, held)
    source, divided, trained, held = photo_sides(tmp_path, None)
    assert trained & held and noted(source, "Copies of held-out photos", "--fresh")
    assert np.array_equal(photo_sides(tmp_path, divided)[1].held, divided.held)


def write_rows(folder, count, classes):
    write(folder / "t.csv", rows(range(count)[::-1], classes))


def write_files(folder, count, classes):
    for start in range(0, count, 6):
        write(folder / f"{start}.csv", rows(range(start, start + 6), classes))


def write_images(folder, count, classes):
    shutil.rmtree(folder, ignore_errors=True)
    for i in range(count):
        picture(folder / f"{classes[i % 3]}/{i}.png", (i % 256, i // 256, 0), mode="RGB")


def write_arrays(folder, count, classes):
    folder.mkdir(exist_ok=True)
    write_idx(folder / "train-images-idx3-ubyte", np.random.RandomState(0).randint(256, size=(count, 8, 8)))
    write_idx(folder / "train-labels-idx1-ubyte", np.resize([ord(name) for name in classes], count))


@pytest.mark.parametrize("make", [write_rows, write_files, write_images, write_arrays])
def test_sides_survive_the_loss_of_the_state_folder(tmp_path, make):
    device = Device(tmp_path / "d")
    for count, classes in ((240, "abc"), (420, "cab")):
        make(tmp_path / "d", count, classes)
        device.hold_out = HoldOut()
        device.read()


@pytest.mark.parametrize("make", [write_rows, write_files, write_images, write_arrays])
def test_the_sides_that_the_first_release_chose_are_kept(tmp_path, make):
    make(tmp_path / "d", 120, "abc")
    device = Device(tmp_path / "d", None)
    released = device.read()
    assert released.data_id != Device(tmp_path / "d").read().data_id
    assert device.read().data_id == released.data_id
    make(tmp_path / "d", 240, "cab")
    device.read()


def test_a_table_of_few_cases_is_trained_on_each_and_still_scored(tmp_path):
    source = open_source(write(tmp_path / "t.csv", "".join(f"{i % 20},{i % 2}\n" for i in range(1000))))
    data = source.load(recipe_of(source), source.classes)
    assert len(np.unique(data.train_x)) == 20 and 50 < len(data.val_y) < 150


def test_the_file_is_bounded_and_forgets_what_has_been_gone_longest(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MAX_ABSENT", 2)
    hold_out, keys = HoldOut(), np.arange(5, dtype=np.uint64)
    for i in range(5):
        hold_out = hold_out.updated(keys[i : i + 1], np.array([i == 3]))
    hold_out.write(tmp_path / "file")
    assert HoldOut.read(tmp_path / "file").sides(keys).tolist() == [NEW, NEW, TRAINED, HELD, TRAINED]


def test_a_damaged_or_newer_file_is_named(tmp_path):
    assert HoldOut.read(tmp_path / "none") is None
    assert "newer gossipfl" in refusal(HoldOut.read, write(tmp_path / "file", b"\x81\xa6format\x02"))
    HoldOut(np.arange(3, dtype=np.uint64), np.ones(3, bool)).write(tmp_path / "file")
    whole = (tmp_path / "file").read_bytes()
    for length in range(len(whole)):
        with pytest.raises(ValueError):
            HoldOut.read(write(tmp_path / "file", whole[:length]))
