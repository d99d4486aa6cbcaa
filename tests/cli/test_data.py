import io

import pytest

from launcher.cli.main import main
from tests.data import examples
from tests.data.examples import ALPACA, PACK, questions


@pytest.fixture
def preview(tiny_model, tmp_path, capsys):
    def preview(rows, handlers, *options):
        (tmp_path / "job.yaml").write_text(examples.job(tiny_model, tmp_path, rows, *handlers).to_yaml())
        assert main(["data", "preview", "--config", str(tmp_path / "job.yaml"), *options]) == 0
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().out

    return preview


def test_supervised_tokens_are_marked_without_colour(preview):
    shown = preview([{"instruction": "[red]\x1b[2J", "output": "龘"}], [ALPACA])
    assert "<|im_start|>user\n[red]\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦龘<|im_end|>⟧\n" in shown
    assert "\x1b" not in shown


def test_and_highlighted_in_a_terminal(preview, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32m⟦a0<|im_end|>⟧" in preview(questions(1), [ALPACA])


def test_a_closed_pipe_ends_it_as_any_other_command(preview, tmp_path, monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            if text:
                raise BrokenPipeError

    preview(questions(1), [ALPACA])
    monkeypatch.setattr("sys.stdout", Closed())
    assert main(["data", "preview", "--config", str(tmp_path / "job.yaml")]) == 141


def test_the_histogram_counts_lengths_before_any_cut(preview):
    shown = preview([*questions(3), {"instruction": "x" * 99, "output": "a"}], [ALPACA], "--rows", "0")
    counts = {" ".join(line.split()[:-2]): line.split()[-2] for line in shown.splitlines() if line.endswith("#")}
    assert counts == {"9 to 16": "1", "17 to 32": "2", "over 64": "1"}
    assert "Row 1" not in shown
    assert "rows.jsonl:4: it has" in shown


def test_packed_rows_from_the_start_of_the_data(preview):
    shown = preview(questions(50), [ALPACA, PACK], "--rows", "1", "--scan", "10")
    assert "-- sample 2" in shown
    assert "10 rows read" in shown
    assert "Only the first 10 rows" in shown


def test_skipped_rows_do_not_use_up_the_scan(preview):
    shown = preview(questions(50), [{"type": "skip", "n": 20}, ALPACA], "--scan", "10", "--rows", str(10**20))
    assert "q20" in shown
    assert "10 rows read" in shown


def test_prepared_rows_are_shown_as_their_labels_have_it(preview):
    assert "⟦<|im_end|>⟧" in preview([{"input_ids": [1, 1, 2, 2], "labels": [-100, 2, -100, -100]}], [])


def test_files_unread_columns_and_repeats_are_named(preview):
    shown = preview([row | {"输入": "x"} for row in questions(3) + questions(2)], [ALPACA])
    assert shown.count("输入") == 1
    assert "rows.jsonl\n5 rows read" in shown
    assert "2 rows repeat an earlier row exactly" in shown
