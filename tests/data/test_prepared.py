import pytest

from launcher import InputError, build_dataset

ROWS = [{"input_ids": [first, 9], "labels": [9, -100]} for first in (3, 4, 5)]


def test_an_own_handler_can_leave_prepared_rows_out(job, tmp_path):
    (tmp_path / "own.py").write_text("def odd(row):\n    return row if row['input_ids'][0] % 2 else None\n")
    rows = build_dataset(job(ROWS, {"type": "odd", "file": str(tmp_path / "own.py")}))
    assert [row["input_ids"][0] for row in rows] == [3, 5]


def test_skipping_is_refused_and_not_ignored(job):
    with pytest.raises(InputError, match="on_error: prepared rows"):
        build_dataset(job(ROWS, loader={"on_error": "skip"}))
