import csv
import json

import pytest

from gossipfl.observe.crashes import write_crash_dump
from gossipfl.observe.metrics import COLUMNS, append_row
from tests.shortages import disk_full


def test_metrics_have_one_header_and_blanks_for_what_was_not_measured(tmp_path):
    path = tmp_path / "metrics.csv"
    append_row(path, {"seconds": 1, "loss": 0.123456789})
    append_row(path, {"seconds": 2.5, "accuracy": 0.0, "bytes_sent": 12_345_678_901})
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert tuple(rows[0]) == COLUMNS
    assert [{key: value for key, value in row.items() if value} for row in rows] == [
        {"seconds": "1", "loss": "0.123457"},
        {"seconds": "2.5", "accuracy": "0.0", "bytes_sent": "12345678901"},
    ]


@pytest.mark.parametrize("torn", [b"2,0.", b"\0\0\0", b"\xff\xff"])
def test_a_row_torn_by_a_power_cut_does_not_spoil_the_next(tmp_path, torn):
    path = tmp_path / "metrics.csv"
    append_row(path, {"seconds": 1})
    path.write_bytes(path.read_bytes() + torn)
    append_row(path, {"seconds": 3})
    assert path.read_bytes().splitlines()[2:] == [torn, b"3" + b"," * (len(COLUMNS) - 1)]


def test_a_crash_dump_holds_the_error_the_state_and_the_stacks(tmp_path):
    path = write_crash_dump(tmp_path / "new" / "dumps", "ab", RuntimeError("boom"), {"peers": ["orin"]})
    dump = json.loads(path.read_text())
    assert (path.name, dump["error"], dump["peers"]) == ("crash-ab.json", ["RuntimeError: boom\n"], ["orin"])
    assert "test_a_crash_dump_holds" in "".join(line for stack in dump["threads"].values() for line in stack)


def test_a_file_begun_with_fewer_columns_keeps_their_order(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_text(
        "seconds,progress,samples_trained,peers,exchanges,bytes_sent,loss,val_loss,accuracy,macro_f1\n"
    )
    append_row(path, {"seconds": 1, "macro_f1": 0.5})
    assert path.read_text().splitlines()[1] == "1,,,,,,,,,0.5"


@pytest.mark.parametrize("rows_before", [0, 1])
def test_a_full_disk_leaves_no_part_of_a_row_or_of_the_header(tmp_path, rows_before):
    path = tmp_path / "metrics.csv"
    path.touch()
    for _ in range(rows_before):
        append_row(path, {"seconds": 1})
    before = path.read_bytes()
    with disk_full(len(before) + 5), pytest.raises(OSError):
        append_row(path, {"seconds": 2})
    assert path.read_bytes() == before


def test_a_full_disk_leaves_no_part_of_a_crash_dump(tmp_path):
    with disk_full(50), pytest.raises(OSError):
        write_crash_dump(tmp_path / "dumps", "ab", RuntimeError("boom"), {})
    assert not list((tmp_path / "dumps").iterdir())
