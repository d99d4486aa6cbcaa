"""How kernels are compiled, and cached on disk."""

import logging
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, event

from launcher.files import cache_folder

log = logging.getLogger(__name__)

Array = np.ndarray


def _kernel_folder() -> str:
    """Named after a hash of all the kernels' sources, since Numba notices changes only in a function's own file."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("kernels/*.py")))
    root = Path(numba.config.CACHE_DIR, "mindlaunch").expanduser() if numba.config.CACHE_DIR else cache_folder()
    return str(root / f"kernels-{blake2b(sources, digest_size=8).hexdigest()}")


CACHE_FOLDER = _kernel_folder()


ROUTINE_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "forceinline": True}
routine = numba.njit(no_cpython_wrapper=True, **ROUTINE_OPTIONS)
"""A part of a kernel. It cannot allocate, so its array views need no reference counts, and it is always inlined."""


class _CacheFiles(caching.IndexDataCacheFile):
    """Numba's index and data files. Any that is damaged counts as missing, so the kernel is compiled again."""

    def _load_index(self) -> dict:
        try:
            return super()._load_index()
        except Exception:  # unpickling can raise anything
            return {}

    def _dump(self, content: object) -> bytes:
        data = super()._dump(content)
        return data + blake2b(data).digest()  # pickle ignores what follows its data

    def _load_data(self, name: str) -> Any:
        content = Path(self._data_path(name)).read_bytes()
        data, digest = content[: -blake2b.MAX_DIGEST_SIZE], content[-blake2b.MAX_DIGEST_SIZE :]
        return pickle.loads(data) if blake2b(data).digest() == digest else None

    def save(self, key: object, data: object) -> None:
        super().save(key, (key, data))

    def load(self, key: object) -> object:
        """Processes that compile different signatures at once may give them one file, so each file names its own."""
        saved_key, data = super().load(key) or (None, None)
        return data if saved_key == key else None


class _KernelCache(caching.FunctionCache):
    has_warned = False

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp())

    def save_overload(self, signature: object, compiled: object) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            if not _KernelCache.has_warned:
                log.warning("Cannot write to %s (%s), so the next run compiles again", self.cache_path, error.strerror)
            _KernelCache.has_warned = True


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls, whose `prange` loops run on Numba's threads."""
    compiled = numba.njit(parallel={"prange": True}, nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    others, numba.config.CACHE_DIR = numba.config.CACHE_DIR, CACHE_FOLDER
    with suppress(RuntimeError):  # no folder at all is writable, so each run compiles
        compiled._cache = _KernelCache(function)
    numba.config.CACHE_DIR = others
    return compiled


@routine
def thread_range(count: int, thread: int, threads: int) -> tuple[int, int]:
    """The start and the end of a thread's part of `count` tasks."""
    return count * thread // threads, count * (thread + 1) // threads


class _CompilationLogger(event.Listener):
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
    with event.install_listener("numba:compile", _CompilationLogger()):
        yield
