import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from launcher.store.journal import Journal, Result, Shard, read_in_order

TOTAL = 23


def result(number):
    return Result(number, number % 5 == 0, 0, number, b'{"id":%d,"text":"a\\tb"}\n{"sample":1}' % number)


def test_a_journal_of_version_1_is_read_and_a_stray_file_is_not(tmp_path):
    (tmp_path / "journal-0-of-1").write_bytes(b'd863a8d9 0 0 1 7\t{"id":0}\t{"id":0}\n')
    (tmp_path / "journal-0-of-1.bak").touch()
    assert Journal(tmp_path, Shard(), 2).done == 1
    assert list(read_in_order(tmp_path)) == [Result(0, 0, 1, 7, b'{"id":0}\n{"id":0}')]


@given(st.lists(st.integers(1, 5), max_size=5), st.randoms(use_true_random=False))
def test_after_any_broken_runs_each_prompt_is_answered_once_and_comes_back_in_order(counts, random):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for count in counts:
            for part in range(count):
                with closing(Journal(folder, Shard(part, count), TOTAL)) as journal:
                    lacking = list(filter(journal.lacks, range(TOTAL)))
                    written = random.sample(lacking, random.randint(0, len(lacking)))
                    for number in written:
                        journal.append(result(number))
                if written:  # the kill may tear the last line
                    data = journal.path.read_bytes()
                    journal.path.write_bytes(data[: len(data) - random.randint(0, 30)])
        with closing(Journal(folder, Shard(), TOTAL)) as journal:
            for number in filter(journal.lacks, range(TOTAL)):
                journal.append(result(number))
        assert (journal.done, journal.failed) == (TOTAL, 5)
        assert list(read_in_order(folder)) == [result(number) for number in range(TOTAL)]
        assert sum(path.read_bytes().count(b'{"sample":1}') for path in folder.iterdir()) == TOTAL


def test_a_damaged_line_costs_only_its_own_prompt(tmp_path):
    with closing(Journal(tmp_path, Shard(), 3)) as journal:
        for number in range(3):
            journal.append(result(number))
    journal.path.write_bytes(journal.path.read_bytes().replace(b'"id":1', b'"id":\0'))
    assert list(filter(Journal(tmp_path, Shard(), 3).lacks, range(3))) == [1]
    assert list(read_in_order(tmp_path)) == [result(0)]
