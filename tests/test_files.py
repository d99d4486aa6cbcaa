import pytest

from launcher import InputError
from launcher.files import atomic, new_folder, read_json


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "file") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_a_failed_write_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError) as raised, atomic(tmp_path / "out") as draft:
        (draft / "inner").touch()
    assert raised.value.filename == str(tmp_path / "out")


def test_a_folder_appears_whole_and_only_once(tmp_path):
    with new_folder(tmp_path / "out") as draft:
        (draft / "file").touch()
        assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="already exists"), new_folder(tmp_path / "out"):
        pass


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": ', r"file:2: not valid JSON"),
        (b"[]", "JSON object"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b"[" * 10**5, "JSON"),
    ],
    ids=["cut off", "list", "utf-16", "deep"],
)
def test_bad_json_is_named(content, message, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_json(tmp_path / "file")
