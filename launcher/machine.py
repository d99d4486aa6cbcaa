"""The cores and memory that this process may use, which in a container is less than the machine has."""

import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
OWN_GROUPS = Path("/proc/self/cgroup")

_memory_ceiling: int | None = None
"""How far this process may grow, if other workers share its machine."""


def usable_cores() -> int:
    """Physical cores within the affinity mask and the CPU quota. A core's second thread adds nothing to vector code."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    quotas = [
        math.ceil(int(words[0]) / int(words[1]))
        for group in _groups("cpu")
        if (words := _words(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"))
        and words[0].isdigit()
    ]
    return min([len(cpus_by_core()), *quotas])


def cpus_by_core() -> list[list[int]]:
    """The CPUs in the affinity mask, grouped by physical core."""
    cores: dict[object, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _words(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.setdefault(tuple(siblings) or cpu, []).append(cpu)
    return list(cores.values())


def available_memory() -> int:
    """Bytes that can be allocated without swapping, passing a memory limit or taking another worker's share."""
    amounts = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        if (limit := _words(group / "memory.max", group / "memory.limit_in_bytes")) and limit[0].isdigit():
            amounts.append(int(limit[0]) - _memory_in_use(group))
    if _memory_ceiling is not None:
        amounts.append(_memory_ceiling - _own_memory())
    return max(min(amounts), 0)


def share_memory(workers: int) -> None:
    """Keep to one part of what is free now. Workers start together, and each would otherwise count on all of it."""
    global _memory_ceiling
    _memory_ceiling = None
    if workers > 1:
        _memory_ceiling = _own_memory() + available_memory() // workers


def _memory_in_use(group: Path) -> int:
    """What all of a control group's processes hold, less the file cache, which the kernel frees on demand."""
    if not (usage := _words(group / "memory.current", group / "memory.usage_in_bytes")):
        return _own_memory()
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    # In version 1, only the total_ counts include the groups below this one.
    cache = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))
    return int(usage[0]) - cache


def _own_memory() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _groups(controller: str) -> list[Path]:
    """This process's control group and those above it, in version 1 or 2: each may set a limit."""
    groups: list[Path] = []
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            groups += [CGROUP / controllers / part for part in (own, *own.parents)]
    return groups


def _words(*paths: Path) -> list[str]:
    return [word for path in paths if path.exists() for word in path.read_text().split()]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C and SIGTERM wait for the block's end. MindSpore aborts the process if its import is cut short."""
    arrived: list[int] = []
    # Python runs handlers in the main thread only, so no other can be interrupted.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if is_main and callable(signal.getsignal(number))]
    handlers = {number: signal.signal(number, lambda sent, _: arrived.append(sent)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])
