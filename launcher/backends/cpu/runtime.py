"""What the models of one process share: MindSpore's settings, and the cores."""

import sys
from threading import RLock

from launcher.errors import InputError
from launcher.machine import uninterrupted

ONE_PASS_AT_A_TIME = RLock()
"""A pass uses every core. Neither MindSpore's operators nor Numba's fallback thread pool is safe for two threads."""


def start_mindspore(threads: int) -> None:
    """A program that has imported MindSpore owns its settings, and they are left alone. Otherwise the job sets them."""
    is_ours = "mindspore" not in sys.modules
    with uninterrupted():
        import mindspore

    if is_ours:
        mindspore.set_device("CPU")
        mindspore.device_context.cpu.op_tuning.threads_num(threads)
        # Otherwise operators queue for other threads, and each read of a result spins until those are given a core.
        mindspore._c_expression.disable_multi_thread()
    elif (device := mindspore.get_context("device_target")) != "CPU":
        cause = f"this job runs MindSpore's operators on the CPU, but the program's MindSpore device is {device}"
        raise InputError(cause, fix='call mindspore.set_device("CPU") first, or run the job in its own process')
