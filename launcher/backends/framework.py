"""Importing MindSpore, which takes seconds and aborts the process if an exception cuts it short."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's handlers of Ctrl-C and SIGTERM run only when the block ends."""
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
