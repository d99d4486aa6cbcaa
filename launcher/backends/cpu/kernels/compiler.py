"""How kernels are compiled, and cached on disk."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import event

from launcher.files import cache_folder

log = logging.getLogger(__name__)

Array = np.ndarray


def _kernel_folder() -> str:
    """Named after all the sources, as Numba would watch only one."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("kernels/*.py")))
    root = Path(numba.config.CACHE_DIR, "mindlaunch").expanduser() if numba.config.CACHE_DIR else cache_folder()
    return str(root / f"kernels-{blake2b(sources, digest_size=8).hexdigest()}")


CACHE_FOLDER = _kernel_folder()


routine = numba.njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
"""A part of a kernel. It cannot allocate, so its array views need no reference counts, and it is always inlined."""


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls, whose `prange` loops run on Numba's threads."""
    compiled = numba.njit(parallel={"prange": True}, nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    others, numba.config.CACHE_DIR = numba.config.CACHE_DIR, CACHE_FOLDER
    with suppress(RuntimeError):  # no folder at all is writable, so each run compiles
        compiled.enable_caching()
    numba.config.CACHE_DIR = others
    return compiled


@routine
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    """The start and the end of a thread's part of some tasks."""
    return count * thread // threads, count * (thread + 1) // threads


class _Announcer(event.Listener):
    announced = False

    def on_start(self, _: object) -> None:
        if not self.announced:
            log.info("Compiling the kernels for this CPU and data type. Later runs load them from %s", CACHE_FOLDER)
        self.announced = True

    def on_end(self, _: object) -> None:
        pass


@contextmanager
def announcing_compilation() -> Iterator[None]:
    """Explain the wait, if anything in the block has to be compiled."""
    with event.install_listener("numba:compile", _Announcer()):
        yield
