import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.cluster import logs
from launcher.cluster.logs import LogReader


@given(st.text("a运\n", max_size=30), st.integers(0, 8))
def test_the_last_lines_are_found_across_blocks(tmp_path_factory, text, count):
    path = tmp_path_factory.getbasetemp() / "tail.log"
    path.write_bytes(text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "BLOCK", 4)
        tail = "".join(LogReader(path, count).read())
    assert tail == ("".join(text.splitlines(keepends=True)[-count:]) if count else "")


def test_a_growing_log_is_read_once_even_when_cut_inside_a_character(tmp_path):
    reader = LogReader(tmp_path / "log")
    assert list(reader.read()) == []
    reader.path.write_bytes("a运".encode()[:2])
    assert "".join(reader.read()) == "a"
    reader.path.write_bytes("a运".encode() + b"\xff")
    assert "".join(reader.read()) == "运\ufffd"


def test_logs_of_all_workers_or_of_one(job, ended):
    ended.log("worker-0").write_text("a\nb\n")
    ended.log("worker-1").write_text("c\nd\n")
    assert job.logs() == job.logs("--follow") == "==> worker-0 <==\na\nb\n\n==> worker-1 <==\nc\nd\n"
    assert job.logs("--worker", 1, "--tail", 1) == "d\n"
    assert job.logs("--worker", "launch") == "starting\n"
    assert "give 0 to 1" in job.command("logs", job.output, "--worker", 2)[2]


def test_before_any_worker_starts_the_launch_log_is_shown(job, ended):
    assert job.logs() == "starting\n"
