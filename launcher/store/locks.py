"""Locks on byte ranges of one file. They reach across NFS, and the system frees them however a process ends."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.errors import InputError
from launcher.workers import Worker

SPAN = 1 << 30


class Locks:
    """Byte 0 guards the job's record. The workers of a run divide the next SPAN bytes."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path.open("ab")

    def close(self) -> None:
        self.file.close()

    @contextmanager
    def record(self) -> Iterator[None]:
        self._lock(fcntl.LOCK_EX, 0, 1)
        try:
            yield
        finally:
            self._lock(fcntl.LOCK_UN, 0, 1)

    def take_part(self, worker: Worker) -> bool:
        """Any two runs collide, whatever their numbers of workers, since each covers the whole span."""
        start, end = (1 + SPAN * rank // worker.count for rank in (worker.rank, worker.rank + 1))
        return self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, start, end - start)

    def is_idle(self) -> bool:
        """Whether no other worker is running. Call it before `take_part`, whose lock it would release."""
        return self.take_part(Worker()) and self._lock(fcntl.LOCK_UN, 1, SPAN)

    def _lock(self, operation: int, start: int, length: int) -> bool:
        try:
            fcntl.lockf(self.file, operation, length, start)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise InputError(
                f"this file system cannot lock files ({error.strerror}), so two runs could spoil one output",
                self.path.parent.parent,
                "write to a local disk or NFS, or mount Lustre with -o flock",
            ) from None
        return True
