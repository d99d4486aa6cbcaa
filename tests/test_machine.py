import os

import pytest

from launcher import machine

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="limits are read on Linux only")


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_groups", lambda controller: [tmp_path])
    return tmp_path


@pytest.mark.parametrize(
    "files", [{"cpu.max": "50000 100000"}, {"cpu.cfs_quota_us": "100000", "cpu.cfs_period_us": "100000"}]
)
def test_a_containers_quota_limits_the_cores(group, files):
    for name, text in files.items():
        (group / name).write_text(text)
    assert machine.usable_cores() == 1


def test_no_quota_leaves_the_affinity_mask(group, monkeypatch):
    (group / "cpu.max").write_text("max 100000")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {9001, 9002, 9003})
    assert machine.usable_cores() == 3


def test_a_containers_limit_bounds_the_memory(group):
    (group / "memory.max").write_text("1000")
    assert machine.available_memory() < 1000


def test_a_limit_on_a_group_above_counts_whatever_the_groups_are_called(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "OWN_GROUPS", tmp_path / "own")
    (tmp_path / "own").write_text("0::/my jobs/task 1\n")
    (tmp_path / "my jobs").mkdir()
    (tmp_path / "my jobs/memory.max").write_text("1000")
    assert machine.available_memory() < 1000
