import string
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gossipfl.errors import UsageError
from gossipfl.store.keys import Key, default_key_file, new_key, parse_key, read_key, read_or_make_key

KEY = Key(bytes(range(100, 120)))
TEXT = KEY.text


@given(st.binary(min_size=20, max_size=20))
def test_a_key_comes_back_from_its_text(secret):
    assert parse_key(Key(secret).text, "here") == Key(secret)


def test_new_keys_are_long_and_distinct_and_hidden_from_repr():
    assert len(new_key().secret) >= 16 and new_key() != new_key()
    assert repr(KEY) == "Key()"


def test_every_single_typo_is_caught_and_never_repeated():
    typos = set()
    for at in range(len(TEXT)):
        head, tail = TEXT[:at], TEXT[at + 1 :]
        typos |= {head + tail, head + tail[:1] + TEXT[at] + tail[1:]}
        for letter in string.ascii_lowercase + string.digits + "-":
            typos |= {head + letter + tail, head + letter + TEXT[at:]}
    for typo in typos - {TEXT}:
        with pytest.raises(UsageError, match="GOSSIPFL_KEY") as caught:
            parse_key(typo, "GOSSIPFL_KEY")
        assert TEXT[6:12] not in str(caught.value) and TEXT[-6:] not in str(caught.value)


@pytest.mark.parametrize("phrase", ["", "hunter2", "correct horse battery staple", "a" * 45])
def test_a_chosen_phrase_is_refused(phrase):
    with pytest.raises(UsageError, match="generated, not chosen"):
        parse_key(phrase, "here")


def test_a_key_of_a_later_release_asks_for_an_upgrade():
    with pytest.raises(UsageError, match="newer gossipfl"):
        parse_key("gfl2-abc", "here")


SAVED = {
    "bare": TEXT.encode(),
    "crlf": f"{TEXT}\r\n".encode(),
    "padded": f"\n  {TEXT} \t\n\n".encode(),
    "bom": f"{TEXT}\n".encode("utf-8-sig"),
    "powershell": f"{TEXT}\r\n".encode("utf-16"),
    "capitals": TEXT.upper().encode(),
    "cmd echo": f'"{TEXT}" \r\n'.encode(),
    "env file": f"GOSSIPFL_KEY={TEXT}\n".encode(),
    "shell": f"export GOSSIPFL_KEY='{TEXT}'\n".encode(),
    "comment": f"# the café fleet\n{TEXT}\n".encode("cp1252"),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=list(SAVED))
def test_key_files_are_read_as_people_save_them(tmp_path, data):
    (tmp_path / "key").write_bytes(data)
    assert read_key(tmp_path / "key") == KEY


def test_a_file_with_two_keys_is_refused(tmp_path):
    (tmp_path / "key").write_text(f"{TEXT}\n{new_key().text}\n")
    with pytest.raises(UsageError):
        read_key(tmp_path / "key")


def test_a_key_given_in_place_of_its_file_is_not_repeated():
    with pytest.raises(UsageError, match="GOSSIPFL_KEY") as caught:
        read_key(Path(TEXT))
    assert TEXT[5:] not in str(caught.value)


@pytest.mark.parametrize(("name", "reason"), [("absent", "No such file"), (".", "Is a directory")])
def test_an_unreadable_key_file_is_explained(name, reason):
    with pytest.raises(UsageError, match=reason):
        read_key(Path(name))


def test_a_key_is_made_once_and_only_its_owner_can_read_it(tmp_path):
    path = default_key_file()
    assert path == tmp_path / "config" / "gossipfl" / "key"
    key, made = read_or_make_key(path)
    assert made and read_or_make_key(path) == (key, False)
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_nodes_that_start_together_end_up_with_one_key(tmp_path):
    together = threading.Barrier(4)

    def start(path):
        together.wait(10)
        return read_or_make_key(path)

    with ThreadPoolExecutor(4) as pool:
        for path in (tmp_path / str(attempt) for attempt in range(10)):
            keys, made = zip(*pool.map(start, [path] * 4))
            assert set(keys) == {read_key(path)} and sum(made) == 1


def test_a_damaged_key_file_is_never_replaced(tmp_path):
    (tmp_path / "key").write_text(TEXT[:-1])
    with pytest.raises(UsageError, match="cut short"):
        read_or_make_key(tmp_path / "key")
    assert (tmp_path / "key").read_text() == TEXT[:-1]


def test_a_file_past_the_limit_is_refused_rather_than_read_in_part(tmp_path):
    (tmp_path / "key").write_text(TEXT + "\n" * 9000 + new_key().text)
    with pytest.raises(UsageError, match="over 8,192 bytes"):
        read_key(tmp_path / "key")
